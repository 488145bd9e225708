//! Config files, and the settings about the process.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::process::Command;

use keelkv_server::config::Config;
use tempfile::TempDir;

use crate::harness::{Launch, Node, PATIENCE, keelkv_binary, wait_until};

const CLEAN: &str = "# Ours\nport 7000\nrequirepass \"two words\"\nsave 60 1\nsave 10 100\n\
                     repl-backlog-size 2mb\nslave-read-only no\nactivedefrag yes\nbind 127.0.0.1 -::1\n";

fn load(text: &[u8], flags: &[&str]) -> Result<Config, String> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a.conf");
    fs::write(&path, text).unwrap();
    let args: Vec<_> =
        [path.to_str().unwrap()].iter().chain(flags).map(ToString::to_string).collect();
    let mut config = Config::from_args(&args).map_err(|error| format!("{error:#}"))?;
    config.directives.file = None;
    Ok(config)
}

/// The file's path is its first argument, and the harness's flags follow.
fn start_with_file(path: &Path) -> Node {
    Launch::program([keelkv_binary().as_os_str(), path.as_os_str()]).start()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = load(CLEAN.as_bytes(), &[]).unwrap();
    assert_eq!(
        (clean.port, &*clean.requirepass, clean.repl_backlog_size.0),
        (7000, "two words", 2 << 20)
    );
    assert_eq!((&clean.save.0[..], clean.replica_read_only), (&[[60, 1], [10, 100]][..], false));
    for text in [
        format!("\u{feff}{}", CLEAN.replace('\n', " \r\n\r\n\t")).into_bytes(),
        CLEAN.to_uppercase().replace("TWO WORDS", "two words").into(),
        CLEAN.replace('"', "'").replace("port 7000", "port\t\"7000\"").trim_end().into(),
        [b"# caf\xe9, isn't it\n", CLEAN.as_bytes()].concat(),
    ] {
        assert_eq!(load(&text, &[]).as_ref(), Ok(&clean), "{}", text.escape_ascii());
    }
    let flagged = load(CLEAN.as_bytes(), &["--save", "--port 1", "--requirepass", "--x"]).unwrap();
    assert_eq!((flagged.save.0.len(), flagged.port, &*flagged.requirepass), (0, 1, "--x"));
}

#[test]
fn a_bad_file_gets_an_error_that_names_the_cause() {
    let utf16: Vec<_> = CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (text, cause) in [
        (&b"\nprot 1"[..], "a.conf, line 2: unknown setting 'prot'; the nearest is 'port'"),
        (b"requirepass=hunter", "unknown setting 'requirepass='; the nearest is 'requirepass'"),
        (b"requirepass \"hunter", "unbalanced quotes"),
        (b"bind 127.0.0.1 # ours", "a comment must have a line of its own"),
        (b"# Ours\rport 1\r", "a line must end with LF or CRLF"),
        (&utf16, "must be saved as UTF-8"),
        (b"loadmodule /a.so", "loadmodule: keelkv does not support this setting"),
        (b"activedefrag maybe", "must be 'yes' or 'no'"),
        (b"requirepass-file /dev/null", "/dev/null is empty"),
        (b"masterauth-file nowhere", "nowhere: No such file"),
        (b"maxmemory 101%", "less or equal to 100"),
        (b"include nowhere.conf", "cannot read the config file"),
        (b"rename-command nope x", "line 1: there is no such command"),
        (b"rename-command get set", "line 1: there is a command with the new name"),
    ] {
        let error = load(text, &[]).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
    }
}

#[test]
fn a_rewrite_keeps_comments_and_survives_a_restart() {
    let folder = TempDir::new().unwrap();
    let (path, parts) = (folder.path().join("a.conf"), folder.path().join("parts"));
    fs::create_dir(&parts).unwrap();
    fs::write(parts.join("1.conf"), "hz 11\nsave 5 5\nuser old on nopass").unwrap();
    fs::write(parts.join("2.conf"), "hz 12").unwrap();
    let start = format!("# Top\r\nhz 5\r\ninclude {}/*.conf\r\n# Ours\r\n", parts.display());
    fs::write(&path, format!("{start}TIMEOUT 90\r\n# End\r\nrepl-backlog-size 2mb")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let mut node = start_with_file(&path);
    let mut client = node.client();
    assert_eq!(client.run("CONFIG GET hz").texts(), ["hz", "12"]);
    assert_eq!(client.run("CONFIG SET hz 7 timeout 80 activedefrag yes"), "OK");
    assert_eq!(
        client.call(&["CONFIG", "SET", "save", "9 9", "masterauth", "a \"b\"\nport 1\\é"]),
        "OK"
    );
    assert_eq!(client.call(&["ACL", "SETUSER", "ann", "on", ">pw", "~it's", "(+get ~\"a)"]), "OK");
    let state = |node: &Node| format!("{:?}", node.client().pipeline(["CONFIG GET *", "ACL LIST"]));
    let before = state(&node);
    assert_eq!(client.run("CONFIG REWRITE"), "OK");
    let text = fs::read_to_string(&path).unwrap();
    let kept = start.replace("hz 5\r\n", "") + "timeout 80\r\n# End\r\nrepl-backlog-size 2mb\r\n";
    assert!(
        text.starts_with(&kept) && !text.contains("io-threads") && !text.contains("user default"),
        "{text}"
    );
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);

    node.restart();
    assert_eq!(state(&node), before);
    assert_eq!(node.log().matches("no effect on keelkv: activedefrag").count(), 2, "once a run");
    assert_eq!(node.client().run("CONFIG REWRITE"), "OK");
    assert_eq!(fs::read_to_string(&path).unwrap(), text);
    node.client().run("ACL DELUSER old");
    assert!(
        node.client()
            .run("CONFIG REWRITE")
            .error()
            .is_some_and(|error| error.contains("1.conf, line 3"))
    );
}

#[test]
fn a_password_from_a_file_stays_out_of_the_config_file() {
    let folder = TempDir::new().unwrap();
    let [path, secret] = ["a.conf", "secret"].map(|name| folder.path().join(name));
    fs::write(&secret, "\u{feff}hunter 2\r\n").unwrap();
    fs::write(&path, format!("requirepass-file {}\nmaxmemory 50%\n", secret.display())).unwrap();
    let launch = Launch::program([keelkv_binary().as_os_str(), path.as_os_str()]);
    let node = launch.with(&["--masterauth-file", secret.to_str().unwrap()]).start();
    let mut client = node.client();
    assert!(client.run("PING").is_error("NOAUTH"));
    assert_eq!(client.call(&["AUTH", "hunter 2"]), "OK");
    assert_eq!(client.run("CONFIG GET masterauth").texts(), ["masterauth", "hunter 2"]);
    let [limit, whole] =
        ["maxmemory", "total_system_memory"].map(|name| client.info(name).parse::<u64>().unwrap());
    assert!(limit > 0 && limit <= whole / 2, "{limit} of {whole}");

    assert_eq!(client.run("CONFIG REWRITE"), "OK");
    client.run("CONFIG SET requirepass hunter3");
    assert!(client.run("CONFIG REWRITE").error().is_some_and(|e| e.contains("requirepass-file")));
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains("maxmemory 50%") && !text.contains("hunter"), "{text}");
}

#[test]
fn completions_know_the_settings_and_the_tools() {
    let script = r#"source <("$0" completions bash)
        for line in "--tls-repl" "cluster rebal" "cluster status --password-f"; do
            COMP_WORDS=(keelkv $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _keelkv keelkv "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"
        done"#;
    let output = Command::new("bash").args(["-c", script]).arg(keelkv_binary()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(printed, "--tls-replication\nrebalance\n--password-file\n", "{output:?}");
}

#[test]
fn a_renamed_command_has_only_its_new_name_except_in_the_log() {
    let renames = [["set", "put"], ["config", "hidden"], ["flushall", ""], ["get", "set"]];
    let flags: Vec<_> =
        renames.iter().flat_map(|[old, new]| ["--rename-command", old, new]).collect();
    let mut node = Node::start(&flags);
    let mut client = node.client();
    let replies =
        client.pipeline(["PUT a 1", "MULTI", "put b 2", "EXEC", "SET a", "GET a", "SET b"]);
    assert!(
        replies[4] == "1" && replies[5].is_error("ERR unknown command") && replies[6] == "2",
        "{replies:?}"
    );
    for line in ["FLUSHALL", "CONFIG GET hz"] {
        assert!(client.run(line).is_error("ERR unknown command"), "{line}");
    }
    assert_eq!(client.run("hidden GET hz").texts(), ["hz", "10"]);
    node.launch.settings.clear();
    node.restart();
    assert_eq!(node.client().run("MGET a b").texts(), ["1", "2"]);
}

#[test]
fn a_daemon_serves_a_unix_socket_and_tidies_up() {
    let folder = TempDir::new().unwrap();
    let [socket, pid_file] = ["socket", "pid"].map(|name| folder.path().join(name));
    let start = || {
        let flags =
            "--daemonize yes --port 0 --unixsocket socket --unixsocketperm 600 --pidfile pid";
        Command::new(keelkv_binary()).args(flags.split(' ')).current_dir(&folder).output().unwrap()
    };
    assert!(start().status.success());
    let mut client = UnixStream::connect(&socket).unwrap();
    let (mode, pid) =
        (fs::metadata(&socket).unwrap().permissions().mode(), fs::read_to_string(&pid_file));
    let second = start();
    let undisturbed = socket.exists() && pid_file.exists();
    let mut replies = String::new();
    client.write_all(b"INFO server\r\nCLIENT INFO\r\n").unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    client.read_to_string(&mut replies).unwrap();
    UnixStream::connect(&socket).unwrap().write_all(b"SHUTDOWN\r\n").unwrap();
    wait_until("its files are gone", || !socket.exists() && !pid_file.exists());

    assert!(
        replies.contains(&format!("process_id:{}\r", pid.unwrap().trim()))
            && replies.contains("addr=socket:0")
    );
    assert_eq!(mode & 0o777, 0o600);
    assert!(
        undisturbed && String::from_utf8_lossy(&second.stderr).contains("another server"),
        "{second:?}"
    );
}

#[test]
fn systemd_is_told_when_the_server_is_ready() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let command = [
        "env".into(),
        format!("NOTIFY_SOCKET={}", path.display()).into(),
        keelkv_binary().as_os_str().to_owned(),
    ];
    let _node =
        Launch::program(command).with(&["--supervised", "systemd", "--daemonize", "yes"]).start();
    let mut word = [0; 8];
    systemd.recv(&mut word).unwrap();
    assert_eq!(&word, b"READY=1\n");
}
