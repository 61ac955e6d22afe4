//! Reads the matrix that `nvidia-smi topo -m` and `xpu-smi topology -m` print.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use linkmap::topology::MAX_DEVICES;
use regex::Regex;

/// These cells stand for two cards or tiles that have no direct link. `XL*` goes through another tile.
const NO_LINK: [&str; 9] = ["SYS", "SOC", "NODE", "PHB", "PXB", "PIX", "MDF", "XL*", "Unknown"];
const ITSELF: [&str; 2] = ["X", "S"];

/// Holds the cards of a matrix, by the tool's own numbers.
#[derive(Debug, Default, PartialEq)]
pub struct Matrix {
    pub cards: Vec<u32>,
    /// Holds the lanes between two cards, summed over their tiles. The lower number comes first.
    pub links: BTreeMap<(u32, u32), u32>,
}

/// Reads the GPUs' rows and columns, which come before those of network cards.
pub fn parse(text: &str) -> Result<Matrix> {
    // The header is underlined even in a pipe, and xpu-smi has a space inside each name.
    let plain = Regex::new(r"\x1b\[[0-9;]*m")?.replace_all(text, "").replace('|', " ").replace("GPU ", "GPU");
    let mut lines = plain
        .lines()
        .map(|line| line.split_whitespace().collect_vec())
        .filter(|words| words.first().and_then(|name| card_number(name)).is_some());
    let header = lines.next().context("it has no matrix of GPUs")?;
    let columns = header.iter().map_while(|&name| Some((name, card_number(name)?))).collect_vec();
    ensure!(columns.len() <= MAX_DEVICES, "it is over the limit of {MAX_DEVICES} cards or tiles");

    let mut rows = Vec::new();
    for (at, &(name, _)) in columns.iter().enumerate() {
        let row = lines
            .next()
            .filter(|row| row[0] == name)
            .with_context(|| format!("the row of {name} is missing"))?;
        let cells = row.get(1..=columns.len()).with_context(|| format!("the row of {name} is cut"))?;
        ensure!(ITSELF.contains(&cells[at]), "the row of {name} has {:?} in its own column", cells[at]);
        let cells =
            cells.iter().enumerate().map(|(column, cell)| if column == at { Ok(0) } else { lanes(cell) });
        rows.push(cells.collect::<Result<Vec<_>>>().with_context(|| format!("the row of {name}"))?);
    }

    let mut matrix =
        Matrix { cards: columns.iter().map(|(_, card)| *card).unique().collect(), ..Matrix::default() };
    for ((a, &(name_a, card_a)), (b, &(name_b, card_b))) in columns.iter().enumerate().tuple_combinations() {
        ensure!(rows[a][b] == rows[b][a], "the rows of {name_a} and {name_b} disagree on their link");
        if rows[a][b] > 0 && card_a != card_b {
            *matrix.links.entry((card_a.min(card_b), card_a.max(card_b))).or_default() +=
                u32::from(rows[a][b]);
        }
    }
    Ok(matrix)
}

/// Returns the 3 of NVIDIA's `GPU3`, or of Intel's `GPU3/1`, which is a tile of that card.
fn card_number(name: &str) -> Option<u32> {
    name.strip_prefix("GPU")?.split('/').next()?.parse().ok()
}

fn lanes(cell: &str) -> Result<u16> {
    match cell.strip_prefix("NV").or(cell.strip_prefix("XL")).and_then(|lanes| lanes.parse().ok()) {
        Some(lanes) => Ok(lanes),
        None if NO_LINK.contains(&cell) => Ok(0),
        None => bail!("{cell:?} is no known kind of connection"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NVIDIA: &str = "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tGPU NUMA ID\x1b[0m\n\
                          GPU0\t X \tSYS\tNV12\tPIX\t0-3\t\tN/A\n\
                          GPU1\tSYS\t X \tPHB\tSYS\t4-7\t\tN/A\n\
                          GPU2\tNV12\tPHB\t X \tSYS\t0-3\t\tN/A\n\
                          NIC0\tPIX\tSYS\tSYS\t X \n";

    #[test]
    fn each_tools_matrix_gives_the_lanes_between_cards() {
        assert_eq!(parse(NVIDIA).unwrap(), Matrix { cards: vec![0, 1, 2], links: [((0, 2), 12)].into() });
        let intel = "         GPU 4/0  GPU 4/1  GPU 10/0 GPU 10/1 CPU Affinity\n\
                     GPU 4/0  S        MDF      XL8      XL*      0-7\n\
                     GPU 4/1  MDF      S        XL*      XL4      0-7\n\
                     GPU 10/0 XL8      XL*      S        MDF      0-7\n\
                     GPU 10/1 XL*      XL4      MDF      S        0-7\n";
        assert_eq!(parse(intel).unwrap(), Matrix { cards: vec![4, 10], links: [((4, 10), 12)].into() });
    }

    #[test]
    fn a_cut_matrix_is_refused_or_still_holds_every_link() {
        let whole = parse(NVIDIA).unwrap();
        for cut in 0..NVIDIA.len() {
            for part in [&NVIDIA[..cut], &NVIDIA[cut..]] {
                assert!(parse(part).ok().is_none_or(|matrix| matrix == whole), "{part}");
            }
        }
    }

    #[test]
    fn an_unknown_or_one_sided_link_is_refused() {
        let cause = |to| format!("{:#}", parse(&NVIDIA.replacen("NV12", to, 1)).unwrap_err());
        assert_eq!(cause("NV10"), "the rows of GPU0 and GPU2 disagree on their link");
        assert_eq!(cause("FAST"), "the row of GPU0: \"FAST\" is no known kind of connection");
    }
}
