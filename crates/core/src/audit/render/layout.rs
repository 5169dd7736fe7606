//! Paragraphs and tables within `MAX_LINE_WIDTH`. All text must be ASCII.

use crate::audit::format::truncate_middle;
use crate::audit::thresholds::*;

#[derive(Default)]
pub struct TextLayout {
    pub lines: Vec<String>,
}

impl TextLayout {
    /// Wraps at spaces, and indents each line after the first.
    pub fn write_paragraph(&mut self, text: &str) {
        self.write_wrapped(text, "");
    }

    fn write_wrapped(&mut self, text: &str, first_indent: &str) {
        let mut line = String::from(first_indent);
        for word in text.split(' ').map(|word| truncate_middle(word, MAX_LINE_WIDTH - 2)) {
            if line.len() + word.len() > MAX_LINE_WIDTH {
                self.lines.push(std::mem::replace(&mut line, "  ".into()).trim_end().into());
            }
            line = line + &word + " ";
        }
        self.lines.push(line.trim_end().into());
    }

    pub fn write_table<const N: usize>(
        &mut self,
        headings: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) {
        self.write_annotated_table(headings, rows.map(|cells| (cells, None)));
    }

    /// Writes nothing without `rows`. A heading that starts with `>` right-aligns its column. A
    /// first cell that is wider than the other columns allow gets a line of its own. A row's
    /// annotation follows it, unless the next row has the same one.
    pub fn write_annotated_table<'a, const N: usize>(
        &mut self,
        headings: [&str; N],
        rows: impl Iterator<Item = ([String; N], Option<&'a str>)>,
    ) {
        let header = headings.map(|heading| heading.trim_start_matches('>').to_string());
        let mut rows: Vec<_> = [(header, None)].into_iter().chain(rows).collect();
        if rows.len() == 1 {
            return;
        }
        let iter_widths = |column: usize| rows.iter().map(move |(cells, _)| cells[column].len());
        let mut widths: [usize; N] =
            std::array::from_fn(|column| iter_widths(column).fold(0, usize::max));
        let used_width: usize = widths[1..].iter().map(|width| width + 2).sum();
        let max_width = MAX_LINE_WIDTH.saturating_sub(used_width);
        widths[0] = iter_widths(0).filter(|&width| width <= max_width).fold(0, usize::max);
        self.lines.push(String::new());
        for index in 0..rows.len() {
            let next_annotation = rows.get(index + 1).and_then(|row| row.1);
            let (cells, annotation) = &mut rows[index];
            if cells[0].len() > widths[0] {
                self.lines.push(truncate_middle(&std::mem::take(&mut cells[0]), MAX_LINE_WIDTH));
            }
            let cells = cells.iter().zip(widths).zip(headings).map(|((text, width), heading)| {
                if heading.starts_with('>') {
                    format!("{text:>width$}")
                } else {
                    format!("{text:width$}")
                }
            });
            self.lines.push(cells.collect::<Vec<_>>().join("  ").trim_end().into());
            if let Some(annotation) = annotation.filter(|&text| Some(text) != next_annotation) {
                self.write_wrapped(annotation, "  ");
            }
        }
    }
}
