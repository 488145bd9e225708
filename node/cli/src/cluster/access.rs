//! How the tool reaches a server: the login and TLS, under redis-cli's names for them.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use keelkv_link::{Dialer, Tls, TlsOptions};
use redis_protocol::resp2::types::OwnedFrame;
use tokio::time::timeout;

use crate::client::Client;
use crate::local_path::{ensure_local_path, parse_local_path};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const PASSWORD_VARIABLE: &str = "REDISCLI_AUTH";

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Connecting")]
pub struct Access {
    /// The ACL user
    #[arg(long)]
    user: Option<String>,
    /// The password; by default that in REDISCLI_AUTH
    #[arg(long, short = 'a', visible_alias = "pass")]
    password: Option<String>,
    /// A file that holds the password
    #[arg(long = "password-file", env = "KEELKV_PASSWORD_FILE", value_name = "FILE")]
    #[arg(value_parser = read_password)]
    filed_password: Option<String>,
    /// Connect with TLS
    #[arg(long, env = "KEELKV_TLS")]
    tls: bool,
    /// The authority that signed the nodes' certificates
    #[arg(long, value_name = "FILE", requires = "tls", env = "KEELKV_CACERT")]
    #[arg(value_parser = parse_local_path::<String>)]
    cacert: Option<String>,
    /// A folder of such authorities
    #[arg(long, value_name = "FOLDER", requires = "tls")]
    #[arg(value_parser = parse_local_path::<String>)]
    cacertdir: Option<String>,
    /// The certificate to show
    #[arg(long, value_name = "FILE", requires_all = ["tls", "key"], env = "KEELKV_CERT")]
    #[arg(value_parser = parse_local_path::<String>)]
    cert: Option<String>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert", env = "KEELKV_KEY")]
    #[arg(value_parser = parse_local_path::<String>)]
    key: Option<String>,
    /// The server name to ask for
    #[arg(long, value_name = "HOST", requires = "tls")]
    sni: Option<String>,
    /// Accept any certificate
    #[arg(long, requires = "tls")]
    insecure: bool,
    /// The cluster's password must not go to another server.
    #[arg(skip)]
    is_foreign: bool,
}

/// The same for an import's source, which inherits nothing.
#[derive(Args)]
#[command(next_help_heading = "Connecting to the source")]
pub struct SourceAccess {
    /// The ACL user
    #[arg(long, value_name = "USER", requires = "from_password")]
    from_user: Option<String>,
    /// The password
    #[arg(long, value_name = "PASSWORD", visible_alias = "from-pass")]
    from_password: Option<String>,
    /// Connect with TLS
    #[arg(long)]
    from_tls: bool,
    /// As --cacert
    #[arg(long, value_name = "FILE", requires = "from_tls")]
    #[arg(value_parser = parse_local_path::<String>)]
    from_cacert: Option<String>,
    /// As --cacertdir
    #[arg(long, value_name = "FOLDER", requires = "from_tls")]
    #[arg(value_parser = parse_local_path::<String>)]
    from_cacertdir: Option<String>,
    /// As --cert
    #[arg(long, value_name = "FILE", requires_all = ["from_tls", "from_key"])]
    #[arg(value_parser = parse_local_path::<String>)]
    from_cert: Option<String>,
    /// As --key
    #[arg(long, value_name = "FILE", requires = "from_cert")]
    #[arg(value_parser = parse_local_path::<String>)]
    from_key: Option<String>,
    /// As --sni
    #[arg(long, value_name = "HOST", requires = "from_tls")]
    from_sni: Option<String>,
    /// As --insecure
    #[arg(long, requires = "from_tls")]
    from_insecure: bool,
}

impl From<SourceAccess> for Access {
    fn from(source: SourceAccess) -> Self {
        Self {
            user: source.from_user,
            password: source.from_password,
            filed_password: None,
            tls: source.from_tls,
            cacert: source.from_cacert,
            cacertdir: source.from_cacertdir,
            cert: source.from_cert,
            key: source.from_key,
            sni: source.from_sni,
            insecure: source.from_insecure,
            is_foreign: true,
        }
    }
}

fn read_password(path: &str) -> Result<String, String> {
    ensure_local_path(path.as_ref())
        .and_then(|()| keelkv_server::config::read_secret(path.as_ref()))
        .map_err(|error| format!("{error:#}"))
}

impl Access {
    /// `address` is `host:port`. Returns once the node has answered.
    pub async fn connect(&self, address: &str) -> Result<Client> {
        let connect = async {
            let mut client = Client::over(self.dialer()?.connect(address, CONNECT_TIMEOUT).await?)?;
            self.greet(&mut client).await.map(|()| client)
        };
        let connected = timeout(CONNECT_TIMEOUT, connect).await.context("it does not answer");
        connected.flatten().with_context(|| format!("cannot use {address}"))
    }

    fn dialer(&self) -> Result<Dialer> {
        if !self.tls {
            return Ok(Dialer::default());
        }
        // Names are not checked, so the system's authorities would vouch for any web site.
        ensure!(
            self.cacert.is_some() || self.cacertdir.is_some() || self.insecure,
            "TLS needs an authority to trust; name it with --{}cacert",
            self.prefix()
        );
        let options = TlsOptions {
            ca_cert_file: self.cacert.clone().unwrap_or_default(),
            ca_cert_dir: self.cacertdir.clone().unwrap_or_default(),
            client_cert_file: self.cert.clone().unwrap_or_default(),
            client_key_file: self.key.clone().unwrap_or_default(),
            server_name: self.sni.clone(),
            trusts_any_server: self.insecure,
            ..TlsOptions::default()
        };
        let tls = Tls::load(&options).map_err(|cause| anyhow!(cause))?;
        Ok(Dialer { source: None, tls: Some(tls) })
    }

    async fn greet(&self, client: &mut Client) -> Result<()> {
        let inherited = || std::env::var(PASSWORD_VARIABLE).ok().filter(|_| !self.is_foreign);
        let given = self.password.clone().or_else(|| self.filed_password.clone());
        let (password, prefix) = (given.or_else(inherited), self.prefix());
        ensure!(
            password.is_some() || self.user.is_none(),
            "--user needs --password, --password-file or {PASSWORD_VARIABLE}"
        );
        let user = self.user.as_deref().unwrap_or("default");
        let greeting = match &password {
            Some(password) => vec!["AUTH", user, password],
            None => vec!["INFO", "cluster"],
        };
        let answer = async {
            client.send(&greeting).await?;
            client.reply().await
        };
        let answer = answer.await.with_context(|| match self.tls {
            true => format!("it may want a trusted certificate, in --{prefix}cert"),
            false => format!("it may want --{prefix}tls"),
        })?;
        match answer {
            OwnedFrame::Error(error) => Err(anyhow!(
                "the login was refused; check --{prefix}user and --{prefix}password: {error}"
            )),
            _ => Ok(()),
        }
    }

    fn prefix(&self) -> &'static str {
        if self.is_foreign { "from-" } else { "" }
    }
}
