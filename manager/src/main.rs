fn main() -> std::process::ExitCode {
    linkmap_manager::main()
}
