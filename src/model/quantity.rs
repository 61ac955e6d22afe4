//! Parses Kubernetes quantities, such as `512Mi` or `2k`.

/// Returns the quantity's value, if that is a whole number.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let power =
        |names: [&str; 6]| names.iter().position(|name| *name == suffix.trim()).map(|at| at as u32 + 1);
    let factor = match suffix.trim() {
        "" => 1,
        _ => (power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024_u128.pow(power)))
            .or(power(["k", "M", "G", "T", "P", "E"]).map(|power| 1000_u128.pow(power)))
            .or_else(|| 10_u128.checked_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?))?,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(factor)?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    (scaled % scale == 0).then(|| (scaled / scale).try_into().ok())?
}

/// Returns any quantity in thousandths, which is as fine as the API server stores those of resources. A value
/// beyond the range of the result becomes its nearest end.
pub fn thousandths(text: &str) -> Option<u64> {
    let decimal =
        ["n", "u", "m", "k", "M", "G", "T", "P", "E"].into_iter().zip([-3, -2, -1, 1, 2, 3, 4, 5, 6]);
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let mut suffixes = decimal
        .map(|(suffix, power)| (suffix, 1000_f64.powi(power)))
        .chain(binary.map(|(suffix, power)| (suffix, 1024_f64.powi(power))));
    let (number, factor) = suffixes
        .find_map(|(suffix, factor)| Some((text.strip_suffix(suffix)?, factor)))
        .unwrap_or((text, 1.0));
    Some((number.parse::<f64>().ok()? * factor * 1000.0).round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_the_api_server_writes() {
        let read = ["5", "2k", "2Ki", "1.5Gi", "1e3", " 256 Mi"].map(|text| parse(text).unwrap());
        assert_eq!(read, [5, 2000, 2048, 3 << 29, 1000, 256 << 20]);
        for text in ["", "Gi", "-1", "0.5", "500m", "1gi", "1GB", "1.2.3", "99Ei", "1e99"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn reads_fractions_and_huge_values_in_thousandths() {
        let read = ["100m", "0.1", "2", "1.5Ki", "12e-3", "2000000n", "-1", "1e999", "9E"].map(thousandths);
        assert_eq!(read, [100, 100, 2000, 1_536_000, 12, 2, 0, u64::MAX, u64::MAX].map(Some));
        assert_eq!(["", "Gi", "1GB", "two"].map(thousandths), [None; 4]);
    }
}
