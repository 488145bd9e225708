//! The payloads of DUMP and FUNCTION DUMP: RDB records, a version and a checksum.

use keelkv_types::{Item, Kind, Label, Limits};

use crate::rdb::{
    CRC, Fault, Input, Output, Templates, UnsupportedType, Version, code, decode_value,
    encode_value, skip_key_metadata, value_type,
};

/// Memcached flags follow the value after this. Redis reads nothing past the value.
const FLAGS_MARK: &[u8] = b"keelkv-flags";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PayloadError {
    #[error("the payload's version or checksum is wrong")]
    Footer,
    #[error(transparent)]
    Content(#[from] Fault),
}

/// An item's value, without its key and deadline.
pub fn value_payload(item: &Item, compress: bool) -> Vec<u8> {
    let (mut out, version) = (Output::new(compress, ()), Version::needed_by(item));
    let value_type = value_type(item, version);
    out.reserve(item.memory_bytes());
    out.byte(value_type);
    encode_value(&mut out, item, value_type);
    if let Some(label) = item.label().filter(|label| label.flags != 0) {
        FLAGS_MARK.iter().chain(&label.flags.to_le_bytes()).for_each(|&byte| out.byte(byte));
    }
    seal(out, version)
}

pub fn read_value(payload: &[u8], key: &[u8], limits: &Limits) -> Result<Item, PayloadError> {
    let (mut input, version) = open(payload)?;
    let mut value_type = input.byte()?;
    if value_type == code::KEY_META && !version.is_valkey() {
        if let Some(required) = skip_key_metadata(&mut input)?.filter(|found| found.is_required) {
            return Err(Fault::UnsupportedType(UnsupportedType::KeyMetadata(required.class)).into());
        }
        value_type = input.byte()?;
    }
    let templates = Templates::default();
    let mut item = decode_value(&mut input, (value_type, version), key, None, limits, &templates)?;
    if let Some(Ok(flags)) = input.0.strip_prefix(FLAGS_MARK).map(<[u8; 4]>::try_from)
        && item.kind() == Kind::String
    {
        item.set_label(Some(Label { flags: u32::from_le_bytes(flags), cas: 0 }));
    }
    if item.is_emptied() { Err(Fault::Invalid("a collection is empty").into()) } else { Ok(item) }
}

/// Whether `payload` has a later version than any that keelkv writes.
pub fn has_foreign_version(payload: &[u8]) -> bool {
    let footer = payload.last_chunk::<10>();
    footer.is_some_and(|&[low, high, ..]| {
        Version(u16::from_le_bytes([low, high])) > Version::RELEASED_ENTRIES
    })
}

/// The sources of function libraries.
pub fn libraries_payload(sources: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut out = Output::new(true, ());
    for source in sources {
        out.byte(code::FUNCTION);
        out.string(source.as_ref());
    }
    seal(out, Version::COMMON)
}

/// A record of another type gives [`Fault::UnknownType`].
pub fn read_libraries(payload: &[u8]) -> Result<Vec<Vec<u8>>, PayloadError> {
    let ((mut input, _), mut sources) = (open(payload)?, Vec::new());
    while !input.0.is_empty() {
        match input.byte()? {
            code::FUNCTION => sources.push(input.string()?.to_vec()),
            other => return Err(Fault::UnknownType(other).into()),
        }
    }
    Ok(sources)
}

/// Makes a payload of any records, with a checksum that is right.
pub fn with_footer(mut records: Vec<u8>, version: Version) -> Vec<u8> {
    records.extend(version.0.to_le_bytes());
    records.extend(crc_fast::checksum(CRC, &records).to_le_bytes());
    records
}

fn seal(mut out: Output, version: Version) -> Vec<u8> {
    let (len, mut pieces) = (out.len(), out.take().into_iter());
    let mut whole = pieces.next().unwrap_or_default();
    whole.reserve_exact(len + 10 - whole.len());
    pieces.for_each(|piece| whole.extend(piece));
    with_footer(whole, version)
}

fn open(payload: &[u8]) -> Result<(Input<'_>, Version), PayloadError> {
    let (checked, checksum) = payload.split_last_chunk().ok_or(PayloadError::Footer)?;
    let (records, version) = checked.split_last_chunk().ok_or(PayloadError::Footer)?;
    let (version, checksum) =
        (Version(u16::from_le_bytes(*version)), u64::from_le_bytes(*checksum));
    // A checksum of 0 means none, as in the RESTORE with which Redis replicates HIMPORT.
    let intact =
        version.is_readable() && (checksum == 0 || checksum == crc_fast::checksum(CRC, checked));
    if intact { Ok((Input(records), version)) } else { Err(PayloadError::Footer) }
}
