//! RESP as the one-line text that transcripts hold. Unlike a client, it keeps every distinction.

pub fn replies(mut bytes: &[u8], mode: &str) -> Vec<String> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| reply(&mut bytes, mode))).collect()
}

/// A line for each command in a piece of the log, apart from `SELECT 0`.
pub fn log(bytes: &[u8]) -> Vec<String> {
    let plain = |command: String| {
        let words = command[2..command.len() - 2].split("\", \"");
        let quoted = words.map(|word| {
            if word.is_empty() || word.contains([' ', '\\']) {
                format!("\"{word}\"")
            } else {
                word.into()
            }
        });
        format!("log: {}", quoted.collect::<Vec<_>>().join(" "))
    };
    let lines: Vec<_> =
        replies(bytes, "").into_iter().map(plain).filter(|line| line != "log: SELECT 0").collect();
    if lines.is_empty() { vec!["log:".into()] } else { lines }
}

fn reply(bytes: &mut &[u8], mode: &str) -> String {
    let end = bytes.windows(2).position(|pair| pair == b"\r\n").expect("a whole line");
    let (kind, line) = (char::from(bytes[0]), String::from_utf8_lossy(&bytes[1..end]).into_owned());
    *bytes = &bytes[end + 2..];
    let text = match (kind, line.parse::<usize>()) {
        ('$', Err(_)) | ('_', _) => return "nil".into(),
        ('*', Err(_)) => return "nil-array".into(),
        ('$' | '=', Ok(len)) => {
            let text = format!("\"{}\"", bytes[..len].escape_ascii()).replace("\\'", "'");
            *bytes = &bytes[len + 2..];
            if kind == '=' { format!("={text}") } else { text }
        }
        ('*' | '~' | '>' | '%', Ok(count)) => {
            let count = if kind == '%' { count * 2 } else { count };
            let mut items: Vec<_> = (0..count).map(|_| reply(bytes, "")).collect();
            if kind == '%' || mode == "=" {
                items = items
                    .chunks(2)
                    .map(|pair| pair.join(if kind == '%' { ": " } else { ", " }))
                    .collect();
            }
            if mode == "~" || mode == "=" {
                items.sort();
            }
            let name = ["", "set", "push", "map"]["*~>%".find(kind).expect("just matched")];
            format!("{name}[{}]", items.join(", "))
        }
        _ => format!("{kind}{line}"),
    };
    if mode == "?" && kind != '-' { format!("any {kind}") } else { text }
}
