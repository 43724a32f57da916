//! An async service with a read-through cache in front of a slow folder.
//!
//! ```sh
//! cargo run -p kv-client --example read_through -- 127.0.0.1:7420 127.0.0.1:8000 docs &
//! echo cache.md | nc -N 127.0.0.1 8000
//! ```
//!
//! A connection names a file of the folder in one line, and gets its bytes, as they were up to a
//! minute ago. While the node is down, the service is slower and no less right.

use std::{env, io, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use kv_client::AsyncClient;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

const FRESH_FOR: Duration = Duration::from_secs(60);
const WORTH_WAITING: Duration = Duration::from_millis(100);

#[derive(Clone)]
struct Service {
    cache: AsyncClient,
    folder: PathBuf,
}

impl Service {
    async fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let key = format!("file:{name}");
        if let Ok(Some(entry)) = self.cache.get(&key).await {
            return Ok(entry.value);
        }
        let bytes = tokio::fs::read(self.folder.join(name)).await?;
        // A slow reader must not replace what a later one has stored.
        if let Err(error) = self.cache.with_ttl(FRESH_FOR).put_if_absent(&key, &bytes).await {
            eprintln!("{name:?} was not cached: {error}");
        }
        Ok(bytes)
    }

    async fn answer(&self, mut stream: TcpStream) -> Result<()> {
        let mut line = String::new();
        BufReader::new(&mut stream).take(256).read_line(&mut line).await?;
        ensure!(!line.contains('/'), "{line:?} is outside the folder");
        Ok(stream.write_all(&self.read(line.trim_end()).await?).await?)
    }

    async fn serve(self, listener: TcpListener) -> Result<()> {
        loop {
            let (this, (stream, _)) = (self.clone(), listener.accept().await?);
            tokio::spawn(
                async move { this.answer(stream).await.inspect_err(|it| eprintln!("{it}")) },
            );
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [server, listen, folder] = &arguments[..] else {
        bail!("usage: read_through NODE LISTEN FOLDER");
    };
    let cache = AsyncClient::connect(server).await?.with_timeout(WORTH_WAITING);
    Service { cache, folder: folder.into() }.serve(TcpListener::bind(listen).await?).await
}

#[cfg(test)]
mod tests {
    use std::fs;

    use kv_server::{Config, Server};

    use super::*;

    #[tokio::test]
    async fn a_file_comes_from_the_cache_until_the_node_is_gone() -> Result<()> {
        let node = Server::start(Config::new(16 << 20).listen("127.0.0.1:0").lease(FRESH_FOR))?;
        let (folder, listener) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0").await?);
        let (address, cache) =
            (listener.local_addr()?, AsyncClient::connect(node.address()).await?);
        let service = Service { cache, folder: folder.path().into() };
        let hasty = Service { cache: service.cache.with_timeout(WORTH_WAITING), ..service.clone() };
        tokio::spawn(service.serve(listener));
        let ask = async |name: &str| {
            let (mut stream, mut text) = (TcpStream::connect(address).await?, String::new());
            stream.write_all(format!("{name}\n").as_bytes()).await?;
            stream.read_to_string(&mut text).await.map(|_| text)
        };

        for text in ["old", "new"] {
            fs::write(folder.path().join("page"), text)?;
            assert_eq!(ask("page").await?, "old");
        }
        assert_eq!([ask("absent").await?, ask("./page").await?], ["", ""]);
        node.stop()?;
        assert_eq!(hasty.read("page").await?, b"new");
        Ok(())
    }
}
