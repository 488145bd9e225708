//! Where the memory goes, and INFO's section on it.

use keelkv_engine::{Journal, free, memory};

use super::Fields;
use super::process::ratio;
use crate::Node;
use crate::config::Value;

/// A key's share of its table: one cell, in a table that is about two thirds full.
pub const TABLE_BYTES_PER_KEY: usize = 12;

pub struct Usage {
    pub used: usize,
    pub peak: usize,
    pub resident: usize,
    pub startup: usize,
    pub clients: usize,
    pub keys: usize,
}

impl Usage {
    pub fn of(node: &Node) -> Self {
        let engine = &node.engine;
        Self {
            used: memory::used_bytes(),
            peak: memory::peak_bytes(),
            resident: node.history.resident_bytes(),
            startup: node.history.startup_bytes,
            clients: engine.clients.memory_bytes(),
            keys: super::key_count(engine),
        }
    }

    pub fn overhead(&self) -> usize {
        self.startup + self.clients + self.keys * TABLE_BYTES_PER_KEY
    }

    pub fn dataset(&self) -> usize {
        self.used.saturating_sub(self.overhead())
    }

    pub fn dataset_percent(&self) -> f64 {
        100.0 * ratio(self.dataset(), self.used.saturating_sub(self.startup))
    }

    pub fn peak_percent(&self) -> f64 {
        100.0 * ratio(self.used, self.peak)
    }

    pub fn fragmentation_bytes(&self) -> i64 {
        self.resident as i64 - self.used as i64
    }
}

pub fn section(node: &Node, out: &mut Fields) {
    let usage = Usage::of(node);
    // Tools take the first field whose name starts with `used_memory`.
    size(out, "used_memory", usage.used);
    size(out, "used_memory_rss", usage.resident);
    size(out, "used_memory_peak", usage.peak);
    out.add("used_memory_peak_perc", format_args!("{:.2}%", usage.peak_percent()));
    out.add("used_memory_overhead", usage.overhead());
    out.add("used_memory_startup", usage.startup);
    out.add("used_memory_dataset", usage.dataset());
    out.add("used_memory_dataset_perc", format_args!("{:.2}%", usage.dataset_percent()));
    #[cfg(target_os = "linux")]
    {
        let system = rustix::system::sysinfo();
        size(out, "total_system_memory", system.totalram as usize * system.mem_unit as usize);
    }
    let lua = keelkv_lua::usage(&node.engine);
    size(out, "used_memory_lua", lua.eval_vm_bytes);
    out.add("used_memory_vm_eval", lua.eval_vm_bytes);
    out.add("used_memory_scripts_eval", lua.script_bytes);
    out.add("number_of_cached_scripts", lua.scripts);
    out.add("number_of_functions", lua.functions);
    out.add("number_of_libraries", lua.libraries);
    out.add("used_memory_vm_functions", lua.function_vm_bytes);
    size(out, "used_memory_vm_total", lua.eval_vm_bytes + lua.function_vm_bytes);
    out.add("used_memory_functions", lua.library_bytes);
    size(out, "used_memory_scripts", lua.script_bytes + lua.library_bytes);
    size(out, "maxmemory", node.config().maxmemory.0);
    out.add("maxmemory_policy", node.config().maxmemory_policy.render());
    out.add("mem_fragmentation_ratio", format_args!("{:.2}", ratio(usage.resident, usage.used)));
    out.add("mem_fragmentation_bytes", usage.fragmentation_bytes());
    let (log, unread) = (node.log.memory_bytes(), node.log.unread_bytes());
    out.add("mem_not_counted_for_evict", node.engine.uncounted_bytes());
    out.add("mem_replication_backlog", log.saturating_sub(unread));
    out.add("mem_total_replication_buffers", log);
    out.add("mem_clients_normal", usage.clients);
    out.add("mem_allocator", "mimalloc");
    out.add("lazyfree_pending_objects", free::pending_objects());
    out.add("lazyfreed_objects", node.history.freed_objects());
}

/// A size in bytes, and again for people.
fn size(out: &mut Fields, name: &str, bytes: usize) {
    out.add(name, bytes);
    let human = match bytes.max(1).ilog(1024).min(5) {
        0 => format!("{bytes}B"),
        power => {
            let unit = ['K', 'M', 'G', 'T', 'P'][power as usize - 1];
            format!("{:.2}{unit}", ratio(bytes, 1 << (10 * power)))
        }
    };
    out.add([name, "_human"].concat(), human);
}
