/// Prints rows as indented, left-aligned columns.
pub fn print<const N: usize>(rows: &[[String; N]]) {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    for row in rows {
        let line: String =
            row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        println!("{}", line.trim_end());
    }
}
