//! The date, for templates that tell it to the model.

use std::time::{SystemTime, UNIX_EPOCH};

const MONTHS: &str =
    "January February March April May June July August September October November December";
/// From the weekday of 1 January 1970.
const WEEKDAYS: &str = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday";

/// The present time in UTC, in the notation of C's `strftime`.
pub(super) fn strftime_now(format: &str) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    strftime(format, now.as_secs() as usize)
}

fn strftime(format: &str, seconds: usize) -> String {
    let days = seconds / 86_400;
    let (year, month, day) = date(days);
    let month_name = MONTHS.split(' ').nth(month - 1).unwrap_or_default();
    let weekday = WEEKDAYS.split(' ').nth(days % 7).unwrap_or_default();
    let two_digits = |number: usize| format!("{number:02}");
    let fields = [
        ("%Y", year.to_string()),
        ("%y", two_digits(year % 100)),
        ("%m", two_digits(month)),
        ("%B", month_name.to_owned()),
        ("%b", month_name[..3].to_owned()),
        ("%d", two_digits(day)),
        ("%-d", day.to_string()),
        ("%A", weekday.to_owned()),
        ("%a", weekday[..3].to_owned()),
        ("%H", two_digits(seconds / 3600 % 24)),
        ("%M", two_digits(seconds / 60 % 60)),
        ("%S", two_digits(seconds % 60)),
    ];
    fields.iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

/// The year, month and day, `days` after 1 January 1970.
fn date(mut days: usize) -> (usize, usize, usize) {
    let (mut year, mut month) = (1970, 1);
    loop {
        let length = match month {
            2 => 28 + usize::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::strftime;

    #[test]
    fn formats_as_the_date_command_does() {
        let format = "%A %d %b %Y, %B %-d %H:%M:%S";
        assert_eq!(strftime(format, 1_709_210_096), "Thursday 29 Feb 2024, February 29 12:34:56");
        assert_eq!(strftime("%Y-%m-%d", 1_735_689_600), "2025-01-01");
    }
}
