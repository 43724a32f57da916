//! `kv-gateway`: serves a FarKV store to Redis clients.

fn main() -> std::process::ExitCode {
    kv_gateway::main()
}
