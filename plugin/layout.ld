/* Keeps the code that only some configs use together, apart from the rest.
 * The kernel maps a program's pages in large runs, so unused code among used code counts as resident memory.
 * A mangled name has the length of each part before it, and `$LT$` before the type whose trait method it is.
 * One symbol here that every config uses costs a whole run. */
SECTIONS {
  .text.optional : {
    /* DRA, without the records of prepared claims, which every start looks for */
    *(.text.*3dra[4-7][a-z]* .text.*3dra9[a-z]* .text.*3dra12registration* .text.*11DraFrontend9run_tasks* .text.*4pick6groups*)
    /* The subcommands, the answer to them, and Events */
    *(.text.*14linkmap_plugin8commands* .text.*_$LT$linkmap_plugin..commands..* .text.*8topology6matrix*)
    *(.text.*11node_status10NodeStatus* .text.*11node_status10CardStatus* .text.*11node_status1_* .text.*11node_status6socket6answer*)
    *(.text.*6events6report* .text.*6events5event* .text.*6events8problems* .text.*6events7limiter*)
    /* The Kubernetes client */
    *(.text.*11kube_client[0-9]* .text.*13jsonpath_rust[0-9]* .text.*4pest[0-9]* .text.*4jiff[0-9]*)
    *(.text.*10api_server7connect* .text.*9kube_core[0-9]* .text.*11linkmap_k8s[0-9]* .text.*6client6legacy[0-9]*)
    *(.text.*6rustls[0-9]* .text.*6webpki[0-9]* .text.*N4ring[0-9]*) *libring-*:*(.text .text.*)
    *(.text.*_$LT$kube_client..* .text.*_$LT$jsonpath_rust..* .text.*_$LT$rustls..* .text.*_$LT$hyper_util..client..*)
    /* Regexes */
    *(.text.*_$LT$regex_automata..* .text.*_$LT$aho_corasick..*)
    *(.text.*14regex_automata[0-9]* .text.*12regex_syntax[0-9]* .text.*12aho_corasick[0-9]*)
    /* The scanners of NVIDIA's, AMD's and Cambricon's cards, and of groups under /dev */
    *(.text.*6source3amd[0-9]* .text.*..AmdScanner$u20$as* .text.*6nvidia3mig[0-9]* .text.*6nvidia6labels[0-9]* .text.*4pick10partitions*)
    *(.text.*3dev6groups[0-9]* .text.*..groups..Groups$u20$as$u20$linkmap..scan* .text.*14generic_config4read* .text.*N4glob[0-9]* .text.*9sha1_smol[0-9]*)
    *(.text.*7linkmap6driver[0-9]* .text.*9discovery9Discovery* .text.*..NvidiaScanner$u20$as* .text.*..CambriconScanner$u20$as*)
    *(.text.*16nvml_wrapper_sys[0-9]* .text.*9roxmltree[0-9]*)
    /* Error reports and backtraces */
    *(.text.*17annotate_snippets[0-9]* .text.*5gimli[0-9]* .text.*9addr2line[0-9]* .text.*14rustc_demangle[0-9]*)
  }
} INSERT AFTER .text;
