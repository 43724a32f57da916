//! `kv-server`: a memory node.

fn main() -> std::process::ExitCode {
    kv_server::program::main()
}
