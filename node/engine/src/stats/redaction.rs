//! Keeps secrets out of MONITOR and the slow log.

/// A setting whose name has one of these in it is secret.
const SECRET_SETTINGS: [&str; 6] =
    ["pass", "secret", "masterauth", "masteruser", "primaryauth", "primaryuser"];

pub(crate) fn shown_arguments<'a>(request: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let is = |index: usize, word: &str| {
        request.get(index).is_some_and(|arg| arg.eq_ignore_ascii_case(word.as_bytes()))
    };
    let mut shown = request.to_vec();
    let mut hide = |from: usize, count: usize| {
        shown.iter_mut().skip(from).take(count).for_each(|arg| *arg = b"(redacted)");
    };
    if is(0, "auth") {
        hide(1, usize::MAX);
    } else if is(0, "acl") && ["setuser", "getuser", "deluser"].iter().any(|word| is(1, word)) {
        hide(2, usize::MAX);
    } else if is(0, "hello") {
        (1..request.len()).filter(|&at| is(at, "auth")).for_each(|at| hide(at + 1, 2));
    } else if is(0, "migrate") {
        for at in 6..request.len() {
            hide(at + 1, usize::from(is(at, "auth")) + 2 * usize::from(is(at, "auth2")));
        }
    } else if is(0, "config") && is(1, "set") {
        for at in (2..request.len()).step_by(2) {
            let name = String::from_utf8_lossy(request[at]).to_ascii_lowercase();
            hide(at + 1, SECRET_SETTINGS.iter().any(|word| name.contains(word)).into());
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_are_hidden() {
        for (request, shown) in [
            ("AUTH ann pw", "AUTH ? ?"),
            ("hello 3 setname x Auth ann pw", "hello 3 setname x Auth ? ?"),
            ("hello auth ann pw", "hello auth ? ?"),
            ("ACL SETUSER ann >pw on", "ACL SETUSER ? ? ?"),
            ("MIGRATE h 1 auth 0 9 AUTH2 ann pw KEYS k", "MIGRATE h 1 auth 0 9 AUTH2 ? ? KEYS k"),
            (
                "CONFIG SET hz 5 RequirePass pw cluster-secret s",
                "CONFIG SET hz 5 RequirePass ? cluster-secret ?",
            ),
            ("SET auth pw", "SET auth pw"),
        ] {
            let request: Vec<_> = request.split(' ').map(str::as_bytes).collect();
            let text = String::from_utf8(super::shown_arguments(&request).join(&b' ')).unwrap();
            assert_eq!(text.replace("(redacted)", "?"), shown);
        }
    }
}
