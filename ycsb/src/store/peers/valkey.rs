//! Valkey or Redis through the `redis` crate. A batch is one round trip: an MSET and an MGET, which
//! cost the server less than a command for each key.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use redis::{Client, Cmd, Connection, InfoDict, IntoConnectionInfo, Value, io::tcp::TcpSettings};

use super::{Answers, Endpoint, NO_VERSIONS, Peer};
use crate::store::{Call, Options, Session, Store};

pub struct Valkey {
    endpoint: Endpoint,
    client: Client,
    timeout: Option<Duration>,
}

impl Valkey {
    pub fn new(options: &Options) -> Result<Self> {
        let endpoint = Endpoint::new(options, 6379)?;
        let info = match &endpoint {
            Endpoint::Tcp(address) => format!("redis://{address}").into_connection_info(),
            Endpoint::Unix(path) => redis::ConnectionAddr::Unix(path.into()).into_connection_info(),
        };
        let info = info?.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        Ok(Self { endpoint, client: Client::open(info)?, timeout: options.timeout.map(Into::into) })
    }

    fn connect(&self) -> Result<Connection> {
        let connection = self.client.get_connection().context("cannot reach Valkey at --server")?;
        connection.set_read_timeout(self.timeout)?;
        Ok(connection)
    }
}

impl Store for Valkey {
    const NAME: &str = "valkey";

    fn session(&self) -> Result<impl Session> {
        let (puts, gets, request) = Default::default();
        super::session(ValkeyClient { connection: Some(self.connect()?), puts, gets, request })
    }

    fn transport(&self) -> String {
        self.endpoint.transport()
    }

    fn is_private(&self) -> bool {
        false
    }

    fn server_cpu(&self) -> Result<Option<Duration>> {
        let info: InfoDict = redis::cmd("INFO").arg("cpu").query(&mut self.connect()?)?;
        let seconds = ["used_cpu_sys", "used_cpu_user"].iter().map(|name| info.get::<f64>(name));
        Ok(seconds.sum::<Option<f64>>().map(Duration::try_from_secs_f64).transpose()?)
    }
}

struct ValkeyClient {
    /// Gone after an error, which may have left replies unread.
    connection: Option<Connection>,
    puts: Cmd,
    gets: Cmd,
    request: Vec<u8>,
}

impl Peer for ValkeyClient {
    fn answer<'a>(
        &mut self,
        calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()> {
        let Self { puts, gets, request, .. } = self;
        for (command, name) in [(&mut *puts, "MSET"), (&mut *gets, "MGET")] {
            command.clear();
            command.arg(name);
        }
        for call in calls.clone() {
            match call {
                Call::Get(key) => gets.arg(key),
                Call::Put(key, value) => puts.arg(key).arg(value),
                Call::CompareAndSwap(..) => bail!(NO_VERSIONS),
            };
        }
        request.clear();
        let [writes, reads] = [puts, gets].map(|command| {
            let has_keys = command.args_iter().len() > 1;
            if has_keys {
                command.write_packed_command(request);
            }
            has_keys
        });

        let mut connection = self.connection.take().context("the connection failed earlier")?;
        connection.send_packed_command(request)?;
        if writes {
            connection.recv_response()?.extract_error()?;
        }
        let reply = if reads { connection.recv_response()? } else { Value::Array(Vec::new()) };
        let Value::Array(values) = reply else { bail!("MGET got the reply {reply:?}") };
        let mut values = values.iter();
        for call in calls {
            match matches!(call, Call::Get(_)).then(|| values.next()) {
                None => answers.written(),
                Some(Some(Value::BulkString(value))) => answers.read(Some(value)),
                Some(Some(Value::Nil)) => answers.read(None),
                Some(other) => bail!("MGET got {other:?} for a key"),
            }
        }
        self.connection = Some(connection);
        Ok(())
    }
}
