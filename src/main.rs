fn main() -> std::process::ExitCode {
    pier_bridge::commands::main()
}
