//! Reads a connection string as libpq does: a URL or `key=value` pairs, then the `PG*` variables.
//! No error repeats the text, which may hold a password.

mod syntax;

use std::{fmt, path::PathBuf, time::Duration};

use openssl::ssl::SslVersion;
use secrecy::SecretString;
use syntax::{unescaped, without_secrets};
use walpost_core::nearest;

const USUAL_SOCKETS: &str = "/var/run/postgresql";

/// Each key that has an effect, and its variable.
const KEYS: [(&str, &str); 18] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", ""),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslpassword", ""),
    ("sslcrl", "PGSSLCRL"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
];

/// libpq's keys that walpost lacks. To ignore one would lead to another server, or drop a safeguard.
const LACKING: [(&str, &str); 5] = [
    ("gssencmode", "PGGSSENCMODE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("service", "PGSERVICE"),
    ("sslcrldir", "PGSSLCRLDIR"),
];

/// libpq's keys for what walpost must decide itself, or always does.
const IGNORED: [&str; 13] = [
    "client_encoding",
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "replication",
    "sslcompression",
    "sslnegotiation",
    "sslsni",
    "target_session_attrs",
    "tcp_user_timeout",
];

#[derive(Clone, Debug)]
pub struct ConnInfo {
    pub hosts: Vec<Host>,
    pub user: String,
    pub database: String,
    pub password: Option<SecretString>,
    pub passfile: Option<PathBuf>,
    pub options: Option<String>,
    pub application_name: String,
    pub connect_timeout: Duration,
    pub channel_binding: ChannelBinding,
    pub tls: Tls,
    /// A URL of what the text said, less the passwords.
    pub without_secrets: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A name, an address, or the directory of a Unix socket.
    pub name: String,
    /// Is dialled in place of the name.
    pub address: Option<String>,
    pub port: u16,
}

impl Host {
    pub fn is_unix(&self) -> bool {
        self.name.starts_with('/')
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub mode: SslMode,
    pub oldest: SslVersion,
    pub root_cert: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub key_password: Option<SecretString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

impl ConnInfo {
    pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut pairs = syntax::pairs(text.trim())?;
        for (key, name) in LACKING {
            let value = pairs.remove(key).or_else(|| variable(name)).unwrap_or_default();
            if !matches!((key, value.as_str()), (_, "") | ("gssencmode", "disable" | "prefer")) {
                return Err(format!("walpost does not support {key}, or its variable {name}"));
            }
        }
        let known = || KEYS.iter().map(|(key, _)| *key).chain(IGNORED);
        if let Some(unknown) = pairs.keys().find(|key| known().all(|known| known != *key)) {
            // A stray part of a password looks like an unknown key, so only a near miss is named.
            return Err(match nearest(unknown, known()) {
                Some(near) => format!("it has a parameter that walpost does not know; is it {near}?"),
                None => "it has a parameter that walpost does not know".into(),
            });
        }
        let get = |key: &str| {
            let from_variable = || {
                KEYS.iter()
                    .find(|(known, name)| *known == key && !name.is_empty())
                    .and_then(|(_, name)| variable(name))
            };
            pairs
                .get(key)
                .cloned()
                .filter(|value| !value.is_empty())
                .or_else(from_variable)
                .filter(|value| !value.is_empty())
        };
        let in_home = |file: &str| {
            variable("HOME").map(|home| PathBuf::from(home).join(file)).filter(|path| path.exists())
        };
        let file = |key: &str, default: &str| get(key).map(PathBuf::from).or_else(|| in_home(default));
        let user = get("user").or_else(|| variable("USER")).ok_or("it names no user")?;
        let system_roots = get("sslrootcert").is_some_and(|roots| roots == "system");
        let mode = match get("sslmode").as_deref() {
            None if system_roots => SslMode::VerifyFull,
            Some("verify-full") => SslMode::VerifyFull,
            Some(_) if system_roots => return Err("sslrootcert=system needs sslmode=verify-full".into()),
            Some("disable") => SslMode::Disable,
            Some("allow") => SslMode::Allow,
            None | Some("prefer") => SslMode::Prefer,
            Some("require") => SslMode::Require,
            Some("verify-ca") => SslMode::VerifyCa,
            Some(_) => {
                return Err(
                    "sslmode must be disable, allow, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        let seconds = get("connect_timeout")
            .map_or(Ok(0), |text| text.parse())
            .or(Err("connect_timeout is no number"))?;
        Ok(Self {
            without_secrets: without_secrets(&pairs),
            hosts: hosts(get("host"), get("hostaddr"), get("port"))?,
            database: get("dbname").unwrap_or_else(|| user.clone()),
            user,
            password: get("password").map(Into::into),
            passfile: file("passfile", ".pgpass"),
            options: get("options"),
            application_name: get("application_name").unwrap_or_else(|| "walpost".into()),
            connect_timeout: Duration::from_secs(if seconds == 0 { 5 } else { seconds }),
            channel_binding: match get("channel_binding").as_deref() {
                Some("disable") => ChannelBinding::Disable,
                None | Some("prefer") => ChannelBinding::Prefer,
                Some("require") => ChannelBinding::Require,
                Some(_) => return Err("channel_binding must be disable, prefer or require".into()),
            },
            tls: Tls {
                mode,
                oldest: match get("ssl_min_protocol_version").as_deref() {
                    None | Some("TLSv1" | "TLSv1.1" | "TLSv1.2") => SslVersion::TLS1_2,
                    Some("TLSv1.3") => SslVersion::TLS1_3,
                    Some(_) => return Err("ssl_min_protocol_version must be TLSv1.2 or TLSv1.3".into()),
                },
                root_cert: file("sslrootcert", ".postgresql/root.crt").filter(|_| !system_roots),
                crl: file("sslcrl", ".postgresql/root.crl"),
                cert: file("sslcert", ".postgresql/postgresql.crt"),
                key: file("sslkey", ".postgresql/postgresql.key"),
                key_password: get("sslpassword").map(Into::into),
            },
        })
    }

    /// The password that was given, or else the first line of the password file that matches.
    pub fn password_for(&self, host: &Host) -> Option<SecretString> {
        let name = if host.name == USUAL_SOCKETS { "localhost" } else { &host.name };
        let wanted = [name, &host.port.to_string(), &self.database, &self.user];
        let matching = |line: &str| {
            let mut chars = line.chars();
            let mut field = || unescaped(&mut chars, |c| c == ':').0;
            wanted.iter().all(|wanted| ["*", wanted].contains(&field().as_str())).then(|| field().into())
        };
        let from_file = || std::fs::read_to_string(self.passfile.as_ref()?).ok()?.lines().find_map(matching);
        self.password.clone().or_else(from_file)
    }
}

fn hosts(
    names: Option<String>,
    addresses: Option<String>,
    ports: Option<String>,
) -> Result<Vec<Host>, String> {
    let list = |text: Option<String>| -> Vec<String> {
        text.unwrap_or_default().split(',').map(|item| item.trim().into()).collect()
    };
    let (names, addresses, ports) = (list(names), list(addresses), list(ports));
    let count = names.len().max(addresses.len());
    if ports.len() != 1 && ports.len() != count {
        return Err(format!("it has {} ports for {count} hosts", ports.len()));
    }
    let item = |list: &[String], at: usize| list.get(at).filter(|item| !item.is_empty()).cloned();
    let host = |at| {
        let port = item(&ports, at % ports.len())
            .map_or(Ok(5432), |port| port.parse())
            .or(Err("its port is no number"))?;
        let address = item(&addresses, at);
        let name = item(&names, at).or(address.clone()).unwrap_or_else(|| USUAL_SOCKETS.into());
        Ok(Host { name, address, port })
    };
    (0..count).map(host).collect()
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn parse(text: &str) -> Result<ConnInfo, String> {
        ConnInfo::parse(text, |name| (name == "PGPORT").then(|| "6000".into()))
    }

    #[test]
    fn a_url_and_pairs_read_alike() {
        for text in [
            "postgresql://re%20lay:p%40ss'w@a:1,[::1]:2/shop?sslmode=verify-full",
            r"host=a,::1 port = 1,2 user='re lay' password=p@ss\'w dbname=shop sslmode=verify-full",
        ] {
            let info = parse(text).unwrap();
            assert_eq!(info.hosts.iter().map(Host::to_string).collect::<Vec<_>>(), ["a:1", "::1:2"]);
            assert_eq!((info.user.as_str(), info.database.as_str()), ("re lay", "shop"));
            assert_eq!(
                info.without_secrets,
                "postgres://re%20lay@/shop?host=a,%3A%3A1&port=1,2&sslmode=verify-full"
            );
            assert_eq!(info.password.unwrap().expose_secret(), "p@ss'w");
            assert_eq!(info.tls.mode, SslMode::VerifyFull);
        }
    }

    #[test]
    fn variables_fill_what_is_left_out() {
        let info = parse("postgres://me@/?host=%2Ftmp").unwrap();
        assert_eq!(info.hosts, [Host { name: "/tmp".into(), address: None, port: 6000 }]);
        assert_eq!(info.database, "me");
    }

    #[test]
    fn errors_never_repeat_the_password() {
        for text in [
            "postgres://me:hunter/2@db/shop",
            "password=a hunter=2",
            "mysql://me:hunter2@db",
            "password='hunter2",
            "postgres://me%00options%00hunter@db",
        ] {
            assert!(!parse(text).unwrap_err().contains("hunter"), "{text}");
        }
    }
}
