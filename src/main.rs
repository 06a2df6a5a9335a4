fn main() -> std::process::ExitCode {
    leviath::cli::main()
}
