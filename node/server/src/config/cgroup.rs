//! How much memory Linux lets this process have.

use std::fs;
use std::path::Path;

/// The machine's memory, or the limit of a container or systemd unit if that is lower.
pub fn available_memory() -> Option<usize> {
    let machine = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = machine.strip_prefix("MemTotal:")?.split_whitespace().next()?;
    let machine = kibibytes.parse::<usize>().ok()? * 1024;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(lowest_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(machine).min(machine))
}

/// A limit on any enclosing group counts. A container may see its own group at the root, although
/// `groups` names it in full.
fn lowest_limit(root: &Path, groups: &str) -> Option<usize> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| fs::read_to_string(root.join(group).join(file)).ok();
        Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn the_lowest_limit_of_the_enclosing_groups_counts() {
        let root = tempfile::TempDir::new().unwrap();
        for (path, limit) in [
            ("pod/memory.max", "700\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/small/memory.max", "50\n"),
            ("memory/memory.limit_in_bytes", "300\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        for (groups, expected) in [
            ("0::/pod/app\n", Some(700)),
            ("0::/pod/small\n", Some(50)),
            ("0::/\n", None),
            ("5:cpu:/pod/small\n4:memory:/hidden/a:b\n0::/\n", Some(300)),
        ] {
            assert_eq!(super::lowest_limit(root.path(), groups), expected, "{groups}");
        }
    }
}
