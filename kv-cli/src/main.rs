//! `kv`: a FarKV client for the shell.

fn main() -> std::process::ExitCode {
    kv_cli::main()
}
