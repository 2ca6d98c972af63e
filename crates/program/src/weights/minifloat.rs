//! The small float types of the microscaling formats.

/// The value of each 4-bit E2M1 code.
pub const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// A code with all of these bits stands for NaN.
pub const E4M3_NAN: u8 = 0x7f;
pub const E8M0_NAN: u8 = 0xff;

/// An 8-bit E4M3 number. No quantizer writes the code for NaN, which reads as 480.
pub fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (u32::from(code >> 3 & 15), u32::from(code & 7));
    let magnitude = match exponent {
        0 => mantissa as f32 / 512.0,
        _ => f32::from_bits((exponent + 120) << 23 | mantissa << 20),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

/// An 8-bit E8M0 scale: two to the power `code - 127`.
pub fn e8m0(code: u8) -> f32 {
    f32::from_bits(if code == 0 { 1 << 22 } else { u32::from(code) << 23 })
}
