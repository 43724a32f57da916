//! The `ycsb` command.

fn main() -> std::process::ExitCode {
    ycsb::cli::main()
}
