//! Names the ways in which an etcd that serves gRPC well can lack a working JSON gateway.

use std::io::ErrorKind;

const SEPARATE_PORT: &str = "if etcd has --listen-client-http-urls, its JSON gateway is only \
                             there, so name those endpoints";

/// Explains a request that got no HTTP answer.
pub fn explain_silence(error: &ureq::Error, url: &str) -> String {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

    match error {
        // A port that serves only gRPC greets in HTTP/2, and then hangs up. Either may be seen first.
        ureq::Error::Protocol(_) => {
            format!("the answer is not HTTP/1.1 ({error}); {SEPARATE_PORT}")
        }
        ureq::Error::Io(cause)
            if matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) =>
        {
            let tls = match url.starts_with("https") {
                true => "if etcd has --client-cert-auth, give --etcd-cert",
                false => "if etcd serves TLS, give --etcd-ca",
            };
            format!("it hung up ({error}); {tls}; {SEPARATE_PORT}")
        }
        _ => error.to_string(),
    }
}

/// Explains an answer that is not JSON.
pub fn explain_page(status: ureq::http::StatusCode, body: &[u8]) -> String {
    let start = String::from_utf8_lossy(&body[..body.len().min(200)]);
    match (status.as_u16(), start.trim()) {
        // These are the words of Go's HTTP server.
        (404, "404 page not found") => "it has no JSON gateway (404); start etcd with \
            --enable-grpc-gateway, or if it has a --config-file, which leaves the gateway off, \
            add `enable-grpc-gateway: true` there"
            .into(),
        (415, _) => format!("it serves only gRPC (415); {SEPARATE_PORT}"),
        (_, start) => format!("the answer is not etcd's: {status} {start:?}"),
    }
}

/// Explains the gateway's "unavailable". The gateway is a gRPC client of its own etcd, and shows it
/// the server's certificate. etcd's own errors begin with "etcdserver".
pub fn explain_unavailable(why: String, url: &str) -> String {
    if url.starts_with("https") && !why.starts_with("etcdserver") {
        return format!(
            "its JSON gateway cannot connect to etcd itself ({why}); with --client-cert-auth, \
             etcd's --cert-file needs the extended key usage clientAuth beside serverAuth, and an \
             authority in its --trusted-ca-file"
        );
    }
    why
}
