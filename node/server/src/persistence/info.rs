//! INFO's Persistence section.

use std::time::Duration;

use keelkv_engine::Conditions;
use keelkv_replication::{Job, LoadProgress};

use crate::Node;
use crate::info::Fields;

pub(crate) fn report(node: &Node, out: &mut Fields) {
    let (storage, conditions) = (&node.storage, node.engine.conditions());
    let status = storage.status();
    let (save, rewrite) = (&status.save, &status.rewrite);
    let is_starting = status.policy.aof && storage.synced_offset().is_none();
    let is_saving = save.running_since.is_some();
    out.flag("loading", conditions.contains(Conditions::LOADING));
    out.flag("async_loading", false);
    out.add("rdb_changes_since_last_save", storage.unsaved_changes());
    out.flag("rdb_bgsave_in_progress", is_saving || save.is_requested);
    out.add("rdb_last_save_time", status.saved_at / 1000);
    out.add("rdb_last_bgsave_status", verdict(save.failures > 0));
    out.add("rdb_last_bgsave_time_sec", seconds(save.last_duration));
    out.add("rdb_current_bgsave_time_sec", running_seconds(save));
    out.add("rdb_saves", save.started);
    out.add("rdb_saves_consecutive_failures", save.failures);
    out.add("rdb_last_load_keys_loaded", status.loaded_keys);
    out.flag("aof_enabled", status.policy.aof);
    // Tools wait until both of the next two are 0, so a rewrite that is to come shows in one.
    let is_wanted = rewrite.is_requested || is_starting;
    out.flag("aof_rewrite_in_progress", rewrite.running_since.is_some() || is_wanted && !is_saving);
    out.flag("aof_rewrite_scheduled", is_wanted && is_saving);
    out.add("aof_last_rewrite_time_sec", seconds(rewrite.last_duration));
    out.add("aof_current_rewrite_time_sec", running_seconds(rewrite));
    out.add("aof_last_bgrewrite_status", verdict(rewrite.failures > 0));
    out.add("aof_rewrites", rewrite.started);
    out.add("aof_rewrites_consecutive_failures", rewrite.failures);
    out.add("aof_last_write_status", verdict(conditions.contains(Conditions::AOF_FAILING)));
    if status.policy.aof {
        out.add("aof_current_size", storage.aof_bytes());
        out.add("aof_base_size", status.aof_base_bytes);
        out.flag("aof_pending_rewrite", is_wanted && is_saving);
        out.add("aof_delayed_fsync", storage.delayed_syncs());
    }
    if conditions.contains(Conditions::LOADING) {
        report_load(node, &storage.progress, out);
    }
}

fn report_load(node: &Node, progress: &LoadProgress, out: &mut Fields) {
    let (total, loaded) = (progress.total_bytes(), progress.loaded_bytes());
    let elapsed = progress.elapsed();
    out.add("loading_start_time", (node.engine.clock.now() - elapsed.as_millis() as i64) / 1000);
    out.add("loading_total_bytes", total);
    out.add("loading_loaded_bytes", loaded);
    out.add(
        "loading_loaded_perc",
        format_args!("{:.2}", loaded as f64 * 100.0 / total.max(1) as f64),
    );
    let left = total.saturating_sub(loaded) as f64 / loaded.max(1) as f64;
    out.add(
        "loading_eta_seconds",
        if loaded == 0 { 1 } else { (elapsed.as_secs_f64() * left) as u64 },
    );
}

fn verdict(failed: bool) -> &'static str {
    if failed { "err" } else { "ok" }
}

fn running_seconds(job: &Job) -> i64 {
    seconds(job.running_since.map(|since| since.elapsed()))
}

fn seconds(duration: Option<Duration>) -> i64 {
    duration.map_or(-1, |duration| duration.as_secs() as i64)
}
