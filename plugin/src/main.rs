fn main() -> std::process::ExitCode {
    linkmap_plugin::main()
}
