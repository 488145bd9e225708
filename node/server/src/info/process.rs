//! The sections of INFO about the process.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, process};

use nix::sys::resource::{UsageWho, getrusage};

use super::Fields;
use crate::{Node, REDIS_VERSION, VERSION};

/// Differs each time the server starts.
static RUN_ID: LazyLock<String> =
    LazyLock::new(|| std::iter::repeat_with(|| fastrand::digit(16)).take(40).collect());

static EXECUTABLE: LazyLock<PathBuf> = LazyLock::new(|| env::current_exe().unwrap_or_default());

static SYSTEM: LazyLock<String> = LazyLock::new(|| {
    let system = rustix::system::uname();
    [system.sysname(), system.release(), system.machine()]
        .map(|part| part.to_string_lossy())
        .join(" ")
});

pub fn server(node: &Node, out: &mut Fields) {
    let config = node.config();
    let (uptime, micros) = (node.started.elapsed().as_secs(), node.engine.clock.now_micros());
    out.add("redis_version", REDIS_VERSION);
    out.add("server_name", "keelkv");
    out.add("keelkv_version", VERSION);
    out.add("redis_mode", if node.engine.is_cluster() { "cluster" } else { "standalone" });
    out.add("os", &*SYSTEM);
    out.add("arch_bits", usize::BITS);
    out.add("multiplexing_api", if cfg!(target_os = "linux") { "epoll" } else { "kqueue" });
    out.add("process_id", process::id());
    out.add("run_id", &*RUN_ID);
    out.add("tcp_port", if config.port == 0 { config.tls_port } else { config.port });
    out.add("http_port", config.http_port);
    out.add("config_file", config.directives.file.clone().unwrap_or_default().display());
    out.add("server_time_usec", micros);
    out.add("uptime_in_seconds", uptime);
    out.add("uptime_in_days", uptime / 86_400);
    out.add("hz", config.hz.clamp(1, 500));
    out.add("configured_hz", config.hz);
    out.add("lru_clock", (micros / 1_000_000) & 0xff_ffff);
    out.add("executable", EXECUTABLE.display());
    out.flag("io_threads_active", config.io_threads > 1);
}

pub fn cpu(_: &Node, out: &mut Fields) {
    for (suffix, who) in [("", UsageWho::RUSAGE_SELF), ("_children", UsageWho::RUSAGE_CHILDREN)] {
        let Ok(usage) = getrusage(who) else { continue };
        for (name, time) in [("sys", usage.system_time()), ("user", usage.user_time())] {
            let seconds = format_args!("{}.{:06}", time.tv_sec(), time.tv_usec());
            out.add(["used_cpu_", name, suffix].concat(), seconds);
        }
    }
}

pub fn ratio(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}
