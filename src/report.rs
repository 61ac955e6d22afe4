//! Describes a node to people, for the commands of every program. No I/O.

pub mod status;
pub mod svg;

/// Replaces the characters that a terminal would obey, that would reorder a line, or that XML would refuse.
pub fn printable(text: &str) -> String {
    text.replace(is_unprintable, " ")
}

/// Does the same for each line of a text, and ends each with a newline.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

/// Writes indented JSON in which those characters are escaped. JSON itself demands that only for some of them.
pub fn printable_json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(value)?;
    let mut escaped = String::with_capacity(json.len() + 1);
    for c in json.chars().chain(['\n']) {
        match c != '\n' && is_unprintable(c) {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    Ok(escaped)
}

fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_value_and_text_loses_its_control_characters() {
        let text = "a\x1b[2J\u{9b}b\x7f\u{202e}\né";
        let json = printable_json(&text).unwrap();
        assert!(!json.trim_end().contains(is_unprintable), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        assert_eq!(printable_lines(text), "a [2J b  \né\n");
    }
}
