fn main() -> std::process::ExitCode {
    kubectl_linkmap::main()
}
