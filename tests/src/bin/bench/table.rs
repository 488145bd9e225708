//! Prints results as a Markdown table, a row at a time.

use anyhow::{Result, ensure};

use crate::servers::Product;

#[derive(Clone, Copy)]
pub enum Better {
    Higher,
    Lower,
}

/// A figure that is compared, and remarks that are not.
pub struct Cell {
    pub value: f64,
    pub remarks: String,
}

impl Cell {
    /// For a server that lacks what the case needs.
    pub const ABSENT: Self = Self { value: f64::NAN, remarks: String::new() };
}

impl From<f64> for Cell {
    fn from(value: f64) -> Self {
        Self { value, remarks: String::new() }
    }
}

pub struct Table {
    products: Vec<Product>,
    failures: usize,
}

impl Table {
    pub fn new(caption: &str, products: &[Product]) -> Self {
        println!("{caption}\nThe ratio is keelkv's advantage over the better peer.\n");
        print_row("case", "ratio", products.iter().map(|product| product.name().into()));
        print_row("---", "---:", products.iter().map(|_| "---".into()));
        Self { products: products.to_vec(), failures: 0 }
    }

    pub fn add(&mut self, case: &str, better: Better, cells: Vec<Result<Cell>>) {
        self.failures += cells.iter().filter(|cell| cell.is_err()).count();
        let ratio = ratio(&self.products, better, &cells);
        let texts = cells.iter().map(|cell| match cell {
            Ok(Cell { value, .. }) if value.is_nan() => format!("{:>6}", "-"),
            Ok(Cell { value, remarks }) if remarks.is_empty() => format!("{:>6}", round(*value)),
            Ok(Cell { value, remarks }) => format!("{:>6} ({remarks})", round(*value)),
            Err(error) => format!("FAILED: {error:#}"),
        });
        print_row(case, &ratio.map_or(String::new(), |ratio| format!("{ratio:.2}")), texts);
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} measurements failed", self.failures);
        Ok(())
    }
}

/// keelkv's advantage over the better peer.
pub fn ratio(products: &[Product], better: Better, cells: &[Result<Cell>]) -> Option<f64> {
    let values = |of_keelkv: bool| {
        let chosen =
            products.iter().zip(cells).filter(move |(p, _)| (**p == Product::Keelkv) == of_keelkv);
        chosen.filter_map(|(_, cell)| Some(cell.as_ref().ok()?.value)).filter(|v| !v.is_nan())
    };
    let ours = values(true).next()?;
    Some(match better {
        Better::Higher => ours / values(false).reduce(f64::max)?,
        Better::Lower => values(false).reduce(f64::min)? / ours,
    })
}

/// At least three significant digits.
pub fn round(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

fn print_row(case: &str, ratio: &str, cells: impl Iterator<Item = String>) {
    let cells: String = cells.map(|cell| format!(" {cell:<28} |")).collect();
    println!("| {case:<24} | {ratio:>5} |{cells}");
}
