//! Just enough HTTP for a scraper or a probe: one GET to a connection.

const MAX_REQUEST_BYTES: usize = 16 << 10;

/// What is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Request {
    Metrics,
    Alive,
    Ready,
    /// It gets this status.
    Wrong(&'static str),
}

/// Takes a request out of `input`, if all of its head is there.
pub fn take_request(input: &mut Vec<u8>) -> Option<Request> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Request::new(&mut headers);
    let request = match head.parse(input) {
        Ok(status) if status.is_partial() && input.len() <= MAX_REQUEST_BYTES => return None,
        Ok(status) if status.is_complete() => match (head.method?, head.path?.split('?').next()?) {
            ("GET", "/metrics") => Request::Metrics,
            ("GET", "/alive") => Request::Alive,
            ("GET", "/ready") => Request::Ready,
            ("GET", _) => Request::Wrong("404 Not Found"),
            _ => Request::Wrong("405 Method Not Allowed"),
        },
        _ => Request::Wrong("400 Bad Request"),
    };
    input.clear();
    Some(request)
}

/// The bytes of an answer.
pub fn response(status: &str, body: &str) -> Vec<u8> {
    let head = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    format!("HTTP/1.1 {status}\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .into_bytes()
}
