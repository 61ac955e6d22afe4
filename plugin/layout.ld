/* Keeps the code of crates that only some configs use together, apart from the rest.
 * The kernel maps a program's pages in large runs, so unused code among used code counts as resident memory.
 * A mangled name has the length of each part before it. */
SECTIONS {
  .text.optional : {
    /* The Kubernetes client */
    *(.text.*11kube_client[0-9]* .text.*13jsonpath_rust[0-9]* .text.*4pest[0-9]* .text.*4jiff[0-9]*)
    *(.text.*6rustls[0-9]* .text.*6webpki[0-9]* .text.*N4ring[0-9]*) *libring-*:*(.text .text.*)
    /* Regexes */
    *(.text.*14regex_automata[0-9]* .text.*12regex_syntax[0-9]* .text.*12aho_corasick[0-9]*)
    /* NVIDIA's cards */
    *(.text.*16nvml_wrapper_sys[0-9]* .text.*9roxmltree[0-9]*)
    /* Error reports and backtraces */
    *(.text.*17annotate_snippets[0-9]* .text.*5gimli[0-9]* .text.*9addr2line[0-9]* .text.*14rustc_demangle[0-9]*)
  }
} INSERT AFTER .text;
