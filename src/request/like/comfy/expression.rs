//! The arithmetic of ComfyUI's Math Expression node, with which its templates turn seconds into frames. The rules are
//! Python's: `%` takes the divisor's sign, and `round` goes to the even number.

/// The longest expression. It also bounds the depth of the recursion.
const BYTES_MAX: usize = 500;

/// The value of an expression, or `None` if it uses anything but numbers, variables, arithmetic and a few functions.
pub fn evaluate(text: &str, variables: &[(&str, f64)]) -> Option<f64> {
    if text.len() > BYTES_MAX {
        return None;
    }
    let mut parser = Parser { rest: text, variables };
    parser.sum().filter(|value| value.is_finite() && parser.rest.trim().is_empty())
}

struct Parser<'a> {
    rest: &'a str,
    variables: &'a [(&'a str, f64)],
}

impl Parser<'_> {
    /// Moves past a symbol, if that comes next.
    fn takes(&mut self, symbol: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    fn sum(&mut self) -> Option<f64> {
        let mut value = self.term()?;
        loop {
            if self.takes("+") {
                value += self.term()?;
            } else if self.takes("-") {
                value -= self.term()?;
            } else {
                return Some(value);
            }
        }
    }

    fn term(&mut self) -> Option<f64> {
        let mut value = self.factor()?;
        while let Some(symbol) = ["*", "//", "/", "%"].into_iter().find(|symbol| self.takes(symbol)) {
            let other = self.factor()?;
            value = match symbol {
                "*" => value * other,
                "//" => (value / other).floor(),
                "/" => value / other,
                _ => value - other * (value / other).floor(),
            };
        }
        Some(value)
    }

    fn factor(&mut self) -> Option<f64> {
        if self.takes("-") {
            return Some(-self.factor()?);
        }
        let base = self.atom()?;
        if self.takes("**") { Some(base.powf(self.factor()?)) } else { Some(base) }
    }

    fn atom(&mut self) -> Option<f64> {
        if self.takes("(") {
            return self.sum().filter(|_| self.takes(")"));
        }
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) =
            text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '.').unwrap_or(text.len()));
        if !self.takes("(") {
            return self.variables.iter().find(|own| own.0 == word).map(|own| own.1).or(word.parse().ok());
        }
        let mut arguments = vec![self.sum()?];
        while self.takes(",") {
            arguments.push(self.sum()?);
        }
        call(word, &arguments).filter(|_| self.takes(")"))
    }
}

fn call(function: &str, arguments: &[f64]) -> Option<f64> {
    match (function, arguments) {
        ("max", _) => arguments.iter().copied().reduce(f64::max),
        ("min", _) => arguments.iter().copied().reduce(f64::min),
        ("round", [value]) => Some(value.round_ties_even()),
        ("int", [value]) => Some(value.trunc()),
        ("float", [value]) => Some(*value),
        ("floor", [value]) => Some(value.floor()),
        ("ceil", [value]) => Some(value.ceil()),
        ("abs", [value]) => Some(value.abs()),
        ("sqrt", [value]) => Some(value.sqrt()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_follows_pythons_rules_and_anything_else_has_no_value() {
        let of = |text: &str| evaluate(text, &[("a", 2.5)]);
        for (text, value) in [("(5 - 12) % 17", 10.0), ("round(a) + 7 // -2", -2.0), ("-2 ** 2 * max(1, a, 0)", -10.0)]
        {
            assert_eq!(of(text), Some(value), "{text}");
        }
        for text in ["", "a +", "b", "(a", "a a", "1 / 0", "open(a)", "a if a else 1", &"(".repeat(499)] {
            assert_eq!(of(text), None, "{text}");
        }
    }
}
