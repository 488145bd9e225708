//! The checksum records of an increment.
//!
//! A record follows the header and every block of whole commands. It is an annotation, which Redis
//! skips: `#CRC:`, a tag, and the CRC-32C of all earlier bytes of the file, each in eight hexadecimal
//! digits. The tag is the checksum of the header, so that a value does not pass for a record.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crc_fast::{CrcAlgorithm, Digest};

const RECORD_BYTES: usize = 23;
const TAG_END: usize = 13;
const SCAN_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Checksum {
    digest: Digest,
    tag: u32,
}

impl Checksum {
    /// Starts the checksum of a file that begins with `header`.
    pub fn new(header: &[u8]) -> Self {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(header);
        Self { digest, tag: digest.finalize() as u32 }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
    }

    /// Returns the record that belongs after the bytes so far, and adds it to the checksum.
    pub fn end_block(&mut self) -> [u8; RECORD_BYTES] {
        let record = self.encode_record();
        self.update(&record);
        record
    }

    /// Returns the offset after the last record in `start..end` of `file`, or `start` if there is
    /// none. A record with one damaged byte counts, so that its block fails verification and is not
    /// taken for an unfinished write.
    pub fn find_last_record_end(&self, file: &File, start: u64, mut end: u64) -> io::Result<u64> {
        let expected = self.encode_record();
        let is_record = |bytes: &[u8]| {
            let pairs = bytes.iter().zip(&expected[..TAG_END]);
            pairs.filter(|(byte, expected)| byte != expected).nth(1).is_none()
        };
        while end >= start + RECORD_BYTES as u64 {
            let mut window = vec![0; (end - start).min(SCAN_BYTES) as usize];
            let window_start = end - window.len() as u64;
            file.read_exact_at(&mut window, window_start)?;
            if let Some(index) = window.windows(RECORD_BYTES).rposition(is_record) {
                return Ok(window_start + (index + RECORD_BYTES) as u64);
            }
            end = window_start + RECORD_BYTES as u64 - 1;
        }
        Ok(start)
    }

    fn encode_record(&self) -> [u8; RECORD_BYTES] {
        let mut record = *b"#CRC:0000000000000000\r\n";
        let fields = u64::from(self.tag) << 32 | self.digest.finalize();
        hex::encode_to_slice(fields.to_be_bytes(), &mut record[5..21]).expect("16 digits fit");
        record
    }
}

/// Checks the records in a range of a file as that is read.
pub struct Verifier<'a> {
    checksum: &'a mut Checksum,
    /// From the start of the current block.
    remaining: Range<u64>,
    block_len: u64,
}

impl<'a> Verifier<'a> {
    /// `checksum` has the state at the start of `range`, which ends with a record.
    pub fn new(checksum: &'a mut Checksum, range: Range<u64>) -> Self {
        Self { checksum, remaining: range, block_len: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.remaining.is_empty()
    }

    pub fn update(&mut self, commands: &[u8]) {
        self.checksum.update(commands);
        self.block_len += commands.len() as u64;
    }

    /// Returns the length of the record at the start of `input`; 0 if more input is needed.
    pub fn check_record(&mut self, input: &[u8]) -> Result<usize, String> {
        let Some(record) = input.first_chunk::<RECORD_BYTES>() else { return Ok(0) };
        if *record != self.checksum.end_block() {
            return Err(format!(
                "at offset {}: the checksum of the next {} bytes is wrong. If you edited the file, \
                 change #KEELKV:2 at its start to #KEELKV:1",
                self.remaining.start, self.block_len
            ));
        }
        self.remaining.start += std::mem::take(&mut self.block_len) + RECORD_BYTES as u64;
        Ok(RECORD_BYTES)
    }
}
