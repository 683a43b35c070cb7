//! Regular expressions from clients, which write them in RE2's syntax and expect them to match a whole name.

use regex::bytes::{Regex, RegexBuilder};

/// As long as a string in the key of a record may be.
const MAX_LENGTH: usize = i16::MAX as usize;
/// Matching takes time in proportion to this at its worst.
const MAX_COMPILED_BYTES: usize = 1 << 20;
/// To ignore case in a class that goes beyond ASCII, the compiler may visit every character of Unicode.
const MAX_WIDE_CLASSES: usize = 8;

/// Matches in time that is linear in the name's length.
#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    wide_classes: usize,
}

impl Pattern {
    /// The error is a short phrase that does not repeat the text.
    pub fn new(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("it is longer than {MAX_LENGTH} bytes"));
        }
        let (translated, wide_classes) = from_re2(text)?;
        if wide_classes > MAX_WIDE_CLASSES {
            return Err(format!("it has more than {MAX_WIDE_CLASSES} classes that go beyond ASCII"));
        }
        let whole = format!(r"\A(?:{translated})\z");
        // As in RE2, `\w` and the like mean ASCII, which also keeps them small.
        match RegexBuilder::new(&whole).unicode(false).size_limit(MAX_COMPILED_BYTES).build() {
            Ok(regex) => Ok(Self { regex, wide_classes }),
            Err(regex::Error::CompiledTooBig(limit)) => Err(format!("it compiles to more than {limit} bytes")),
            Err(error) => {
                let explanation = error.to_string();
                let cause = explanation.rsplit_once("\nerror: ").map_or("it cannot be parsed", |(_, cause)| cause);
                Err(cause.lines().next().unwrap_or_default().to_owned())
            }
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        self.regex.is_match(name.as_bytes())
    }

    /// Compiling it took about as long as matching this many names.
    pub(crate) fn cost(&self) -> usize {
        self.regex.as_str().len() + 10_000 * self.wide_classes
    }
}

/// Rewrites what RE2 and the `regex` crate read differently, and counts the classes that go beyond ASCII.
fn from_re2(mut rest: &str) -> Result<(String, usize), &'static str> {
    let (mut out, mut depth, mut wide) = (String::new(), 0_usize, 0);
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(r"\Q") {
            let (literal, after) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            literal.chars().for_each(|c| out += &in_mode(c.is_ascii(), &plain(c)));
            rest = after;
            continue;
        }
        match take(&mut rest) {
            '[' => {
                let (class, is_ascii) = class(&mut rest)?;
                wide += if is_ascii { 0 } else { 1 + properties(&class) };
                out += &in_mode(is_ascii, &class);
            }
            c @ ('(' | ')') => {
                // An unopened one would close the group that anchors the expression.
                depth = if c == '(' { depth + 1 } else { depth.checked_sub(1).ok_or("unopened group")? };
                out.push(c);
            }
            '\\' => {
                let (escape, is_ascii) = escape(&mut rest)?;
                wide += properties(&escape);
                out += &in_mode(is_ascii, &escape);
            }
            '.' => out += "(?u:.)",
            c => out += &in_mode(c.is_ascii(), &c.to_string()),
        }
    }
    Ok((out, wide))
}

fn properties(atom: &str) -> usize {
    atom.matches(r"\p").count() + atom.matches(r"\P").count()
}

/// What follows a `[`. RE2 has no classes within classes, nor operations on them, and takes a stray `-` as it is.
fn class(rest: &mut &str) -> Result<(String, bool), &'static str> {
    let negated = rest.strip_prefix('^').inspect(|after| *rest = after).is_some();
    let (mut items, mut is_ascii) = (String::new(), true);
    let (mut may_start_range, mut in_range) = (false, false);
    while items.is_empty() || !rest.starts_with(']') {
        let named = rest.strip_prefix("[:").and_then(|after| after.split_once(":]"));
        let (item, is_one) = if let Some((name, after)) = named {
            *rest = after;
            (format!("[:{name}:]"), false)
        } else if rest.is_empty() {
            return Err("unclosed character class");
        } else {
            match take(rest) {
                '-' if may_start_range && !rest.starts_with(']') => {
                    items.push('-');
                    (may_start_range, in_range) = (false, true);
                    continue;
                }
                '\\' => {
                    let is_one = !rest.starts_with(['d', 'D', 's', 'S', 'w', 'W', 'p', 'P']);
                    let (escape, fits) = escape(rest)?;
                    is_ascii &= fits;
                    (escape, is_one)
                }
                c => {
                    is_ascii &= c.is_ascii();
                    (plain(c), true)
                }
            }
        };
        items += &item;
        (may_start_range, in_range) = (is_one && !in_range, false);
    }
    take(rest);
    Ok((format!("[{}{items}]", if negated { "^" } else { "" }), is_ascii))
}

/// What follows a backslash, and whether it keeps to ASCII.
fn escape(rest: &mut &str) -> Result<(String, bool), &'static str> {
    if rest.is_empty() {
        return Err("trailing backslash");
    }
    let kind = take(rest);
    if !kind.is_ascii_alphanumeric() {
        return Ok((plain(kind), kind.is_ascii()));
    }
    let length = match kind {
        'p' | 'P' | 'x' if rest.starts_with('{') => rest.find('}').ok_or("unclosed escape")? + 1,
        'p' | 'P' => usize::from(rest.starts_with(|c: char| c.is_ascii_alphabetic())),
        'x' => rest.bytes().take(2).take_while(u8::is_ascii_hexdigit).count(),
        _ => 0,
    };
    let argument;
    (argument, *rest) = rest.split_at(length);
    Ok((format!("\\{kind}{argument}"), length == 0))
}

fn in_mode(is_ascii: bool, atom: &str) -> String {
    if is_ascii { atom.to_owned() } else { format!("(?u:{atom})") }
}

fn plain(c: char) -> String {
    regex::escape(c.encode_utf8(&mut [0; 4]))
}

fn take(rest: &mut &str) -> char {
    let mut chars = rest.chars();
    let first = chars.next().expect("the caller has looked");
    *rest = chars.as_str();
    first
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn a_pattern_matches_whole_names_as_in_re2() {
        for (text, matched, unmatched) in [
            ("orders", "orders", "orders-eu"),
            ("a|b", "b", "ab"),
            ("(^a.*)|(^b$)", "abc", "bc"),
            (r"\Qa.b\E-\d+", "a.b-12", "axb-12"),
            (r"[\w-.]{1,249}", "a-b.c_1", "a/b"),
            (r"[a-c-e]+", "b-e", "d"),
            (r"[a&&b[]+", "a&[", "c"),
            (r"[^]a]", "b", "]"),
            (r"[[:upper:]_-]+", "A_-", "a"),
            (r"(?i)\pL+\x31\<", "Ab1<", "11<"),
            (r"é.[\p{Greek}\d]", "éüλ", "éüa"),
            (r"[(]\)", "()", ""),
        ] {
            let pattern = Pattern::new(text).unwrap_or_else(|cause| panic!("{text}: {cause}"));
            assert!(pattern.matches(matched) && !pattern.matches(unmatched), "{text}");
        }
    }

    #[test]
    fn bad_and_huge_patterns_are_refused_in_one_line() {
        let (long, slow) = ("a".repeat(40_000), r"(?i)\p{Any}{0}".repeat(9));
        for text in
            ["(", "a)(b", "[a", "*a", "a\\", "(?=a)\n", r"(a)\1", r"\p{", "[z-a]", "(a{1000}){1000}", &long, &slow]
        {
            let cause = Pattern::new(text).unwrap_err();
            assert!(cause.len() < 100 && !cause.contains(char::is_control), "{cause}");
        }
    }
}
