//! Opens the data directories of standalone nodes.

use super::contents::Contents;
use super::dataset::{load_library, update_values, write_values};
use super::fixture::{Boot, import_directory, list_fixtures};
use super::server::Server;
use crate::harness::Port;

fn check_fixtures(name: &str, boot: Boot, settings: &[&str]) {
    for fixture in list_fixtures(name) {
        let mut server = Server::prepare(Port::reserve(), settings);
        import_directory(&fixture.join("data"), server.node.dir(), boot);
        server.node.restart();
        let stored = Contents::load(&fixture.join("contents.txt"));
        Contents::read(&server).assert_matches(&stored, &format!("{fixture:?}"));
        assert_eq!(server.node.client().run("FCALL base 0"), 7);

        write_values(&server, "new:");
        update_values(&server, "new:");
        load_library(&server, "new");
        let updated = Contents::read(&server);
        assert!(stored.is_subset(&updated) && updated.count_keys() > stored.count_keys());
        if server.node.client().info("aof_enabled") == "1" {
            server.node.restart();
            Contents::read(&server).assert_matches(&updated, &format!("{fixture:?} after SIGKILL"));
        }
        assert!(server.node.stop().success());
        server.node.restart();
        Contents::read(&server).assert_matches(&updated, &format!("{fixture:?} after SIGTERM"));
    }
}

#[test]
fn killed_node_keeps_its_data() {
    check_fixtures("standalone-killed", Boot::Same, &[]);
}

#[test]
fn killed_node_keeps_its_data_after_a_reboot() {
    check_fixtures("standalone-killed", Boot::Different, &[]);
}

#[test]
fn stopped_node_keeps_its_data() {
    check_fixtures("standalone-stopped", Boot::Different, &[]);
}

#[test]
fn node_without_an_aof_keeps_its_data() {
    check_fixtures("standalone-snapshot", Boot::Different, &["--appendonly", "no"]);
}
