//! Reads the arguments of a command from its line of syntax.
//!
//! A word without small letters is a keyword, and any other stands for a value. `[a | b]` is an
//! optional choice, and `<a | b>` a required one. `a [a ...]` is one or more, `[a ...]` any number.

#[derive(Debug, PartialEq)]
pub enum Shape<'a> {
    /// Nothing but the argument's keyword.
    Keyword,
    Value(&'a str),
    OneOf(Vec<Argument<'a>>),
    Block(Vec<Argument<'a>>),
}

#[derive(Debug, PartialEq)]
pub struct Argument<'a> {
    pub keyword: Option<&'a str>,
    pub shape: Shape<'a>,
    pub optional: bool,
    pub repeats: bool,
    pub repeats_keyword: bool,
}

impl<'a> Argument<'a> {
    fn new(shape: Shape<'a>) -> Self {
        Self { keyword: None, shape, optional: false, repeats: false, repeats_keyword: false }
    }

    fn of_sequence(mut arguments: Vec<Self>) -> Option<Self> {
        if arguments.len() > 1 { Some(Self::new(Shape::Block(arguments))) } else { arguments.pop() }
    }
}

#[derive(PartialEq)]
enum Node<'a> {
    Word(&'a str),
    Group { optional: bool, choices: Vec<Vec<Node<'a>>> },
}

/// `None` if the line is malformed.
pub fn parse(line: &str) -> Option<Vec<Argument<'_>>> {
    let is_mark = |letter: char| "[]<>| ".contains(letter);
    let mut tokens = (line.split_inclusive(is_mark))
        .flat_map(|piece| <[_; 2]>::from(piece.split_at(piece.find(is_mark).unwrap_or(0))))
        .filter(|token| !token.trim().is_empty());
    match &choices(&mut tokens, None)?[..] {
        [nodes] => arguments(nodes),
        _ => None,
    }
}

fn choices<'a>(
    tokens: &mut impl Iterator<Item = &'a str>,
    end: Option<&str>,
) -> Option<Vec<Vec<Node<'a>>>> {
    let mut all = vec![Vec::new()];
    loop {
        let node = match tokens.next() {
            token if token == end => return Some(all),
            None | Some("]" | ">") => return None,
            Some("|") => {
                all.push(Vec::new());
                continue;
            }
            Some("[") => Node::Group { optional: true, choices: choices(tokens, Some("]"))? },
            Some("<") => Node::Group { optional: false, choices: choices(tokens, Some(">"))? },
            Some(word) => Node::Word(word),
        };
        all.last_mut()?.push(node);
    }
}

/// Works from the end, since a repeat and a keyword each belong with what is to their right.
fn arguments<'a>(mut nodes: &[Node<'a>]) -> Option<Vec<Argument<'a>>> {
    let mut reversed: Vec<Argument<'a>> = Vec::new();
    while let [before @ .., node] = nodes {
        nodes = before;
        let argument = match node {
            Node::Word("...") => return None,
            Node::Word(name) if name.contains(char::is_lowercase) => {
                Argument::new(Shape::Value(name))
            }
            Node::Word(word) => match reversed.last_mut() {
                Some(next) if next.keyword.is_none() && !next.optional => {
                    next.keyword = Some(word);
                    continue;
                }
                _ => Argument { keyword: Some(word), ..Argument::new(Shape::Keyword) },
            },
            Node::Group { optional, choices } => match &choices[..] {
                [choice] if let [unit @ .., Node::Word("...")] = &choice[..] => {
                    let required = nodes.strip_suffix(unit);
                    nodes = required.unwrap_or(nodes);
                    let unit = Argument::of_sequence(arguments(unit)?)?;
                    let repeats_keyword = unit.keyword.is_some() && unit.shape != Shape::Keyword;
                    Argument {
                        optional: required.is_none(),
                        repeats: true,
                        repeats_keyword,
                        ..unit
                    }
                }
                _ => {
                    let each = |choice: &Vec<_>| Argument::of_sequence(arguments(choice)?);
                    let mut choices: Vec<_> = choices.iter().map(each).collect::<Option<_>>()?;
                    let mut group = match choices.len() {
                        1 => choices.pop()?,
                        _ => Argument::new(Shape::OneOf(choices)),
                    };
                    group.optional |= optional;
                    group
                }
            },
        };
        reversed.push(argument);
    }
    reversed.reverse();
    Some(reversed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_lines_are_refused() {
        for line in ["[a", "a]", "<a]", "a | b", "[]", "[a |]", "a ...", "[...]"] {
            assert_eq!(parse(line), None, "{line}");
        }
    }

    #[test]
    fn a_keyword_repeats_only_if_it_is_written_again() {
        for (line, repeats_keyword) in [("[GET a [GET a ...]]", true), ("[GET a [a ...]]", false)] {
            let (keyword, shape) = (Some("GET"), Shape::Value("a"));
            let expected =
                Argument { keyword, shape, optional: true, repeats: true, repeats_keyword };
            assert_eq!(parse(line), Some(vec![expected]));
        }
    }
}
