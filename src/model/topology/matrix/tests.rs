use fastrand::Rng;

use super::*;
use crate::model::Graph;

const NVIDIA: &str = "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n\
                      GPU0\t X \tSYS\tNV12\tPIX\t0-3\t0\t\tN/A\n\
                      GPU1\tSYS\t X \tPHB\tSYS\t4-7\t1\t\tN/A\n\
                      GPU2\tNV12\tPHB\t X \tSYS\t0-3\t1\t\tN/A\n\
                      NIC0\tPIX\tSYS\tSYS\t X \n";
const INTEL: &str = "         GPU 4/0  GPU 4/1  GPU 10/0 GPU 10/1 CPU Affinity\n\
                     GPU 4/0  S        MDF      XL8      XL*      0-7\n\
                     GPU 4/1  MDF      S        XL*      XL4      0-7\n\
                     GPU 10/0 XL8      XL*      S        MDF      0-7\n\
                     GPU 10/1 XL*      XL4      MDF      S        0-7\n";
const PEER_ACCESS: &str = " \tGPU0\tGPU1\t\n GPU0\tX\tOK\t\n GPU1\tOK\tX\t\n";

fn cause(text: &str) -> String {
    format!("{:#}", Matrix::parse(text).unwrap_err())
}

#[test]
fn a_mesh_with_more_links_than_a_card_has_is_on_a_switch() {
    let is_switched = |cards: usize, cell: &str| {
        let row = |a| format!("GPU{a} {}", (0..cards).map(|b| if a == b { "X" } else { cell }).join(" "));
        let text = format!(
            "{}\n{}\n",
            (0..cards).map(|at| format!(" GPU{at}")).join(""),
            (0..cards).map(row).join("\n")
        );
        let devices = Matrix::parse(&text).unwrap().topology.devices;
        devices.iter().map(|card| card.switched).all_equal_value().unwrap()
    };
    assert_eq!(
        [(8, "NV18"), (4, "NV12"), (16, "NV6")].map(|(cards, cell)| is_switched(cards, cell)),
        [true; 3]
    );
    assert_eq!(
        [(4, "NV6"), (4, "NV4"), (2, "NV18"), (4, "SYS")].map(|(cards, cell)| is_switched(cards, cell)),
        [false; 4]
    );
}

#[test]
fn each_tools_matrix_gives_the_lanes_between_cards() {
    let nvidia = Matrix::parse(NVIDIA).unwrap();
    assert_eq!((nvidia.source, nvidia.lanes()), ("nvidia", [((0, 2), 12)].into()));
    assert_eq!(nvidia.topology.devices.iter().flat_map(|card| card.numa).collect_vec(), [0, 1, 1]);

    let intel = Matrix::parse(INTEL).unwrap();
    assert_eq!((intel.source, intel.lanes()), ("intel", [((4, 10), 12)].into()));
    assert_eq!((intel.numbers, intel.topology.devices[0].tiles), (vec![4, 10], Some(2)));
    let tiles = [TileLink { a: 0, b: 0, lanes: 8 }, TileLink { a: 1, b: 1, lanes: 4 }];
    assert_eq!(intel.topology.links[0].tiles, tiles);
}

#[test]
fn a_matrix_reads_the_same_however_it_was_pasted() {
    for whole in [NVIDIA, INTEL] {
        let each_line = |start, end| whole.lines().map(|line| format!("{start}{line}{end}")).join("");
        for pasted in [
            each_line("> ", "\r\n"),
            each_line("2026-01-02T03:04:05Z GPU worker | ", "\n\n"),
            each_line("", "\r"),
            each_line("gpu01: ", "\n"),
            whole.replace("GPU0", "**GPU0**").replace('\t', " \u{2502} "),
            whole.replace("GPU2\tNIC0", "GPU2\nNIC0"),
            whole.replace("GPU1\tGPU2", "GPU1\nGPU2").replacen("GPU 4/1  GPU 10/0", "GPU 4/1\nGPU 10/0", 1),
            whole.replace("\tNUMA Aff", "\nNUMA Aff\n").replace("CPU Affinity", "CPU\r\nAffinity"),
            whole.replace("SYS\t", "SYS\n").replace("XL* ", "XL*\n"),
            format!(
                "GPU0 has no CPU affinity\nGPU0 CPU affinity is odd\nGPU1 x 2\n{whole}GPU1 x 2\nGPU0 PIX NIC0\n"
            ),
            format!("{whole}\tNVMe0\nGPU0\tPIX\nGPU1\tSYS\nGPU2\tSYS\n"),
            whole.to_lowercase(),
            whole.replace(['\t', ' '], "\u{a0}"),
            whole.replace('\t', " | "),
            whole.replace('\x1b', ""),
            whole.replace('\x1b', "\u{fffd}"),
            whole.replace('\x1b', "^["),
            whole.replace("SYS\tNV12\t", "SYSNV12").replace("GPU1\tGPU2\t", "GPU1GPU2"),
            format!(
                "GPU 0: NVIDIA A40\nGPU0 GPU2 are slow\nme@gpu01:~$ topo\n```\n{whole}```\nGPU1 is not\n"
            ),
            format!("{PEER_ACCESS}{whole}{PEER_ACCESS}{whole}"),
        ] {
            assert_eq!(Matrix::parse(&pasted).unwrap(), Matrix::parse(whole).unwrap(), "{pasted}");
        }
    }
}

#[test]
fn a_cut_or_wrapped_matrix_is_refused_or_still_holds_every_link() {
    for whole in [NVIDIA, INTEL] {
        let links = |matrix: Matrix| (matrix.numbers, matrix.topology.links);
        let expected = links(Matrix::parse(whole).unwrap());
        let lines = |edit: &dyn Fn(&str) -> String| whole.lines().map(edit).join("\n");
        for cut in 0..whole.len() {
            let narrow = lines(&|line| line.chars().take(cut).collect());
            let wrapped =
                lines(&|line| line.as_bytes().chunks(cut + 1).map(String::from_utf8_lossy).join("\n"));
            for part in [&whole[..cut], &whole[cut..], &narrow, &wrapped] {
                assert!(Matrix::parse(part).ok().is_none_or(|matrix| links(matrix) == expected), "{part}");
            }
        }
    }
}

#[test]
fn a_matrix_that_loses_any_word_or_line_is_refused_or_still_holds_every_link() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let whole = *rng.choice(&[NVIDIA, INTEL]).unwrap();
        let separator = *rng.choice(&['\t', ' ', '\n']).unwrap();
        let mut parts = whole.split_inclusive(separator).collect_vec();
        parts.remove(rng.usize(..parts.len()));
        let text = parts.concat();
        let expected = Matrix::parse(whole).unwrap().lanes();
        assert!(Matrix::parse(&text).ok().is_none_or(|matrix| matrix.lanes() == expected), "{text}");
    }
}

#[test]
fn each_refusal_names_its_cause() {
    let edited = |from, to| cause(&NVIDIA.replacen(from, to, 1));
    assert_eq!(edited("NV12", "NV10"), "the rows of GPU0 and GPU2 disagree on their link");
    assert_eq!(edited("PHB", "PIX"), "the rows of GPU1 and GPU2 disagree on their link");
    assert_eq!(edited("NV12", "FAST"), "the row of GPU0 is cut, or \"FAST\" is no known kind of connection");
    assert_eq!(cause(NVIDIA.split_once('\n').unwrap().1), "the matrix is cut: its header is missing");
    assert_eq!(cause(&NVIDIA.replace("GPU2", "GPU3")), "the matrix is cut: it lacks GPU2");
    assert_eq!(cause(&format!("{NVIDIA}{INTEL}")), "it has 2 matrices that differ; keep one");
    for (header, part) in
        [("GPU0 GPU1 ... GPU7 CPU Affinity", "the ellipsis"), ("GPU0 GPU1 GP", "lacks some GPUs")]
    {
        assert!(cause(&format!("{header}\nGPU0 X NV2\nGPU1 NV2 X\n")).contains(part), "{header}");
    }
    assert!(cause("GPU0 GPU1 NIC0\nGPU0 X NV2 NV2\nGPU1 NV2 X NV2").ends_with("is longer than the header"));
    let both =
        format!("$ nvidia-smi topo -m; nvidia-smi topo -mp\n{NVIDIA}{}", NVIDIA.replace("NV12", "PHB"));
    assert_eq!(cause(&both), "it has 2 matrices that differ; keep one");
    assert!(cause(PEER_ACCESS).starts_with("this matrix is from `nvidia-smi topo -p2p`"));
    for command in [
        "$ nvidia-smi topo -mp",
        "ssh node1 'nvidia-smi topo -mp'",
        "Output of nvidia-smi topo -mp:",
        "nvidia-smi topo -mp>out\n# nvidia-smi is from driver 550",
    ] {
        assert!(cause(&format!("{command}\n{NVIDIA}")).contains("`nvidia-smi topo -mp`"), "{command}");
    }
    assert!(cause("  GPU0 GPU1\nGPU0 0 XGMI\nGPU1 XGMI 0\n").contains("show --source amd"));
    assert_eq!(cause(&"GPU0 X\n".repeat(5000)), "it is over the limit of 4096 rows");
    assert_eq!(Matrix::find("a shopping list").unwrap(), None);
}

#[test]
fn cards_behind_one_switch_are_closer_than_those_behind_one_host_bridge() {
    let text = "GPU0 GPU1 GPU2 GPU3 GPU4 CPU Affinity\n\
                GPU0 X PHB PHB PHB SYS\nGPU1 PHB X PXB PXB SYS\nGPU2 PHB PXB X PIX SYS\n\
                GPU3 PHB PXB PIX X SYS\nGPU4 SYS SYS SYS SYS X\n";
    let graph = Graph::new(&Matrix::parse(text).unwrap().topology);
    assert_eq!([2, 1, 0, 4].map(|other| graph.closeness(3, other)), [4, 3, 2, 0]);
}

/// Reads four linked cards whose header and rows end in these, and returns their NUMA nodes and the warnings.
fn numa_nodes(headings: &str, ends: [&str; 4]) -> (String, usize) {
    let row = |at: usize| (0..4).map(|other| if other == at { "X" } else { "NV18" }).join("\t");
    let rows = (0..4).map(|at| format!("GPU{at}\t{}\t{}\n", row(at), ends[at])).join("");
    let matrix = Matrix::parse(&format!("\tGPU0\tGPU1\tGPU2\tGPU3\t{headings}\n{rows}")).unwrap();
    let node = |card: &DeviceInfo| card.numa.map_or("?".into(), |node| node.to_string());
    (matrix.topology.devices.iter().map(node).join(""), matrix.warnings.len())
}

#[test]
fn a_numa_node_is_read_from_a_list_or_a_trimmed_table_or_else_is_missed_aloud() {
    let whole = "CPU Affinity\tNUMA Affinity\tGPU NUMA ID";
    for (headings, first, second, nodes, warnings) in [
        (whole, "0-69 0,3-9,11-17 2", "70-139 1,19-25,27-33 18", "0011", 0),
        (whole, "0-63 0-3 N/A", "64-127 4-7 N/A", "0044", 0),
        (whole, "0-63 0-1 N/A", "0-63 0-1 N/A", "????", 0),
        (whole, "0-63 0-1 N/A", "32-63 1 N/A", "??11", 1),
        (whole, "0-63 N/A N/A", "N/A", "????", 0),
        (whole, "0-63 0 N/A <- slow", "\t3\t\tN/A", "0033", 0),
        (whole, "0-69 0,2-17 2", "\t1,18-33\t18", "00??", 1),
        (whole, "0-63 0", "64-127 1", "0011", 0),
        (whole, "0-63", "", "????", 1),
        (whole, "0-15, 32-47 | 0", "16-31, 48-63 | 1", "0011", 0),
        (whole, "0\u{2013}15 0, 2, 3 N/A", "16\u{2013}31 1, 4, 5 N/A", "0011", 0),
        (whole, "0-63\n0 N/A", "64-127 1\n0 N/A", "00??", 1),
        ("CPU Affinity\tNUMA Affinity\tGPU NU", "0-63 0 N/A", "64-127 1", "0011", 0),
        ("CPU Affinity", "0-63 0 N/A", "64-127 1 N/A", "????", 1),
        ("NUMA", "0", "1", "0011", 0),
        ("NIC0 NUMA node", "PIX 0", "SYS 1", "0011", 0),
        ("NUMA | CPUs | Notes", "0 0-63 fine", "1 64-127 slow", "0011", 0),
        ("NUMA", "0-63 0 N/A", "64-127 1 N/A", "????", 1),
        ("Bus NUMA Notes", "17 0 fine", "65 1 slow", "????", 1),
        ("Socket", "0", "1", "????", 1),
        ("Notes", "fine", "slow", "????", 0),
    ] {
        let found = numa_nodes(headings, [first, first, second, second]);
        assert_eq!(found, (nodes.into(), warnings), "{headings:?} {first:?} {second:?}");
    }
    // One column is blank throughout, so the last is the node of each card's own memory.
    assert_eq!(numa_nodes(whole, ["0,3-9 2", "0,3-9 10", "1,19-25 18", "1,19-25 26"]), ("????".into(), 1));
    assert_eq!(numa_nodes(whole, ["0-69 2", "0-69 10", "70-139 18", "70-139 26"]), ("????".into(), 1));
}

#[test]
fn a_table_in_another_layout_is_refused_for_that() {
    for text in [
        "| | GPU0 | GPU1 | NUMA Affinity |\n| GPU0 | - | NV4 | 0 |\n| GPU1 | NV4 | - | 1 |",
        "| GPU | NUMA | GPU0 | GPU1 |\n| GPU0 | 0 | X | SYS |\n| GPU1 | 1 | SYS | X |",
        ",GPU0,GPU1\nGPU0,X,NV4\nGPU1,NV4,X",
    ] {
        assert!(cause(text).starts_with("the matrix is not laid out as the tool prints it"), "{text}");
    }
    assert_eq!(Matrix::find("up{card=\"gpu0\",node=\"a\"} 1\nup{card=\"gpu1\",node=\"a\"} 1").unwrap(), None);
}

#[test]
fn a_wrapped_matrix_is_refused_or_keeps_its_numa_nodes_or_says_that_it_does_not() {
    let whole = NVIDIA.replace("\t1\t", "\t12\t").replace("\x1b[4m", "").replace("\x1b[0m", "");
    let mut unchanged = 0;
    for width in 1..70 {
        let wrapped = |line: &str| line.as_bytes().chunks(width).map(String::from_utf8_lossy).join("\n");
        let Ok(matrix) = Matrix::parse(&whole.lines().map(wrapped).join("\n")) else { continue };
        for (card, node) in matrix.topology.devices.iter().zip([0, 12, 12]) {
            assert!(card.numa.map_or(!matrix.warnings.is_empty(), |read| read == node), "width {width}");
        }
        unchanged += usize::from(matrix == Matrix::parse(&whole).unwrap());
    }
    assert!(unchanged > 35, "{unchanged}");
}

#[test]
fn a_card_in_mig_mode_has_no_links_whatever_the_other_rows_say() {
    let text = "GPU0 GPU1 GPU2 GPU3\nGPU0 X PIX SYS SYS\nGPU1 NV12 X NV12 NV12\n\
                GPU2 SYS NV12 X NV12\nGPU3 SYS SYS NODE X\n";
    let matrix = Matrix::parse(text).unwrap();
    assert_eq!(matrix.lanes(), [((1, 2), 12)].into());
    assert!(matrix.warnings[0].starts_with("the row of GPU0, GPU3 denies"), "{:?}", matrix.warnings);
    assert_eq!(
        cause(&text.replace("X PIX SYS", "X PIX NV4")),
        "the rows of GPU0 and GPU1 disagree on their link"
    );
}

#[test]
fn cards_with_the_same_cpus_are_close_even_if_links_hide_that() {
    let text = "GPU0 GPU1 GPU2 CPU Affinity\nGPU0 X NV4 NV4 0-7\nGPU1 NV4 X NV4 8-15\nGPU2 NV4 NV4 X 8-15\n";
    let graph = Graph::new(&Matrix::parse(text).unwrap().topology);
    assert_eq!([0, 2].map(|other| graph.closeness(1, other)), [0, 1]);
}

#[test]
fn cards_of_one_numa_node_are_close_even_if_the_matrix_does_not_number_the_nodes() {
    let text =
        "GPU 0/0 GPU 1/0 GPU 2/0 CPU Affinity\nGPU 0/0 S SYS SYS\nGPU 1/0 SYS S NODE\nGPU 2/0 SYS NODE S\n";
    let Matrix { topology, warnings, .. } = Matrix::parse(text).unwrap();
    assert!(warnings[0].contains("xpu-smi 2 never does"));
    assert_eq!([0, 2].map(|other| Graph::new(&topology).closeness(1, other)), [0, 1]);
    assert_eq!(topology.devices[1].numa, None);

    let linked = Matrix::parse("GPU0 GPU1 GPU2\nGPU0 X NV2 NODE\nGPU1 NV2 X NODE\nGPU2 NODE NODE X").unwrap();
    assert_eq!(Graph::new(&linked.topology).closeness(1, 2), 1);
}

#[test]
fn a_gpu_has_the_network_cards_on_its_switch_unless_their_columns_are_cut() {
    let nearest = |text: &str| {
        Matrix::parse(text).unwrap().topology.devices.iter().map(|card| card.rdma.join(",")).join("|")
    };
    let table = "GPU0 GPU1 GPU2 NIC0 NIC1 NIC2 CPU Affinity\n\
                 GPU0 X PIX SYS PXB PXB NODE 0-3\nGPU1 PIX X SYS PXB PXB NODE 0-3\nGPU2 SYS SYS X SYS SYS PHB 4-7\n";
    assert_eq!(nearest(table), "NIC0|NIC1|");
    assert_eq!(
        nearest(&format!("{table}NIC Legend:\r\n  NIC0: ibP2p1s0\r\n  nic1: mlx5_10\r\n")),
        "ibP2p1s0|mlx5_10|"
    );
    assert_eq!(nearest(&table.replace("NIC0 NIC1 NIC2", "mlx5_0 mlx5_bond_1mlx5_2")), "mlx5_0|mlx5_bond_1|");
    let warns = |text: &str| Matrix::parse(text).unwrap().warnings.join("").contains("network cards");
    assert!(!warns(table));
    for unreadable in [table.replace(" NIC0", ""), table.replace("NIC0", "irdma0"), table.replace("PHB", "?")]
    {
        assert_eq!(nearest(&unreadable), "||");
        assert!(warns(&unreadable), "{unreadable}");
    }
}
