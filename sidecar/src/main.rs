fn main() -> std::process::ExitCode {
    linkmap_sidecar::main()
}
