#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| opweld_fuzz::text(bytes));
