/* Keeps the code that a plain scrape never runs together, apart from the rest. plugin/layout.ld explains why, and the patterns. */
SECTIONS {
  .text.optional : {
    /* TLS. Making an HTTP client runs a few functions of rustls' `builder`, `crypto` and `enums` even without it. */
    *(.text.*N6rustls4msgs[679][a-z]* .text.*N6rustls4msgs5codec* .text.*N6rustls4conn* .text.*N6rustls12* .text.*N6rustls5tls1*)
    *(.text.*N6rustls6client[2356][a-z]* .text.*N6rustls6webpki* .text.*N12tokio_rustls* .text.*_$LT$tokio_rustls..*)
    *(.text.*_$LT$rustls..msgs..[a-df-z]* .text.*_$LT$rustls..client..[eht]* .text.*_$LT$rustls..conn..* .text.*_$LT$rustls..webpki..*)
    *(.text.*N6webpki[0-9]* .text.*_$LT$webpki..* .text.*N4ring[0-9]* .text.*$LT$ring..*) *libring-*:*(.text .text.*)
    /* The regex engines for literals, and the rest of them that are never built */
    *(.text.*N12aho_corasick[369][a-z]* .text.*N12aho_corasick11* .text.*_$LT$aho_corasick..[adnp]* .text.*9prefilter12aho_corasick*)
    /* The sources' scanners and settings */
    *(.text.*linkmap6source[0-9]* .text.*linkmap..source..* .text.*linkmap6driver[0-9]* .text.*linkmap..driver..*)
    *(.text.*linkmap8settings[0-9]* .text.*linkmap..settings..* .text.*serde_ignored* .text.*linkmap11device_node* .text.*linkmap11card_filter*)
    *(.text.*nvml_wrapper* .text.*libloading* .text.*walkdir* .text.*N4glob[0-9]* .text.*9sha1_smol[0-9]*)
    /* Pasted matrices, and `show` */
    *(.text.*8topology6matrix* .text.*topology..matrix..* .text.*15linkmap_sidecar4show* .text.*comfy_table* .text.*N4libm[0-9]*)
    /* Backtraces */
    *(.text.*5gimli[0-9]* .text.*9addr2line[0-9]* .text.*14rustc_demangle[0-9]* .text.*11miniz_oxide[0-9]* .text.*12backtrace_rs9symbolize*)
  }
} INSERT AFTER .text;
