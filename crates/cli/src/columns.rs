//! Rows on standard output, with their cells aligned.

use std::io::{self, Write};

pub fn print(rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in &rows {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
        writeln!(io::stdout(), "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
