//! Checks the manual against the repository.

use std::{fs, path::Path};

use linkmap_tests::{read, repository};

/// Lists the anchors that GitHub makes of a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = page.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
    };
    headings.map(anchor).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&read(target)).iter().any(|known| known == anchor))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_exist() {
    let entries =
        ["", "docs"].into_iter().flat_map(|directory| fs::read_dir(repository().join(directory)).unwrap());
    let pages =
        entries.flatten().map(|entry| entry.path()).filter(|path| path.extension() == Some("md".as_ref()));
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("https://")) {
            checked += 1;
            broken.extend((!leads_somewhere(&page, link)).then(|| format!("{}: {link}", page.display())));
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}
