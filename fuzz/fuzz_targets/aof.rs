#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    keelkv_fuzz::aof(input);
});
