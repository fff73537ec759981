//! Tables in Markdown.

pub type Row = Vec<String>;

/// A paragraph and its table, padded so that it also reads well in a terminal. A column without
/// entries is left out, and without rows there is no table.
pub fn table(lead: &str, headings: Row, rows: Vec<Row>) -> Option<String> {
    let width = |column: usize| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        Some((column, widest.filter(|it| *it > 0)?.max(headings[column].chars().count())))
    };
    let columns: Vec<_> = (0..headings.len()).filter_map(width).collect();
    let line = |row: &Row| {
        let cells = columns.iter().map(|(column, width)| format!("| {:width$} ", row[*column]));
        cells.collect::<String>() + "|\n"
    };
    let rule: String = columns.iter().map(|(_, it)| format!("| {} ", "-".repeat(*it))).collect();
    let body: String = rows.iter().map(line).collect();
    (!rows.is_empty()).then(|| format!("{lead}\n\n{}{rule}|\n{body}", line(&headings)))
}

pub fn times(ratio: f64) -> String {
    let decimals = usize::from(ratio < 10.0);
    format!("{ratio:.decimals$}×")
}
