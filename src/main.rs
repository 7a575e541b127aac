fn main() -> std::process::ExitCode {
    h3run::main()
}
