//! The index of a HEIF file: its items, where their bytes are, their properties, and how they refer to one another.
//!
//! Only the boxes that are needed get decoded, so whatever else a camera adds cannot keep a photo from opening.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;

use mp4_atom::{Atom, Decode, FourCC, Header, Iinf, Iloc, Ipma, Iref, Pitm, ReadFrom};

use super::super::checks::Decoded;

const INDEX_BYTES_MAX: usize = 16 << 20;
/// The version and the flags that some boxes begin with.
const VERSION_BYTES: usize = 4;

pub struct Items {
    pub primary: u32,
    pub file_bytes: u64,
    file: File,
    kinds: Iinf,
    locations: Iloc,
    references: Iref,
    associations: Vec<Ipma>,
    properties: Vec<RawBox>,
    /// The data of small items, which lies in the index itself.
    inline_data: Vec<u8>,
}

/// A box that has not been decoded.
pub struct RawBox {
    pub kind: FourCC,
    body: Vec<u8>,
}

impl RawBox {
    fn all_in(mut bytes: &[u8]) -> Decoded<Vec<Self>> {
        let mut boxes = Vec::new();
        while bytes.len() >= 8 {
            let Header { kind, size } = Header::decode(&mut bytes)?;
            let (body, rest) = bytes.split_at_checked(size.unwrap_or(bytes.len())).ok_or("a box is too long")?;
            boxes.push(Self { kind, body: body.into() });
            bytes = rest;
        }
        Ok(boxes)
    }

    pub fn decode<T: Atom>(&self) -> Decoded<T> {
        Ok(T::decode_body(&mut &self.body[..])?)
    }
}

fn named<'a>(boxes: &'a [RawBox], kind: &[u8; 4]) -> Decoded<&'a RawBox> {
    let kind = FourCC::new(kind);
    Ok(boxes.iter().find(|found| found.kind == kind).ok_or_else(|| format!("it has no {kind} box"))?)
}

impl Items {
    pub fn read(mut file: BufReader<File>) -> Decoded<Self> {
        let index = read_index(&mut file)?;
        let index = RawBox::all_in(index.get(VERSION_BYTES..).unwrap_or_default())?;
        let of_properties = RawBox::all_in(&named(&index, b"iprp")?.body)?;
        let associations = of_properties.iter().filter(|found| found.kind == Ipma::KIND).map(RawBox::decode);
        Ok(Self {
            primary: named(&index, b"pitm")?.decode::<Pitm>()?.item_id,
            file_bytes: file.get_ref().metadata()?.len(),
            file: file.into_inner(),
            kinds: named(&index, b"iinf")?.decode()?,
            locations: named(&index, b"iloc")?.decode()?,
            references: named(&index, b"iref").map_or(Ok(Iref { references: Vec::new() }), RawBox::decode)?,
            associations: associations.collect::<Decoded<_>>()?,
            properties: RawBox::all_in(&named(&of_properties, b"ipco")?.body)?,
            inline_data: named(&index, b"idat").map(|found| found.body.clone()).unwrap_or_default(),
        })
    }

    pub fn kind(&self, item: u32) -> Decoded<[u8; 4]> {
        let info = self.kinds.item_infos.iter().find(|info| info.item_id == item);
        Ok(info.and_then(|info| info.item_type).ok_or("an item is missing")?.into())
    }

    /// An item's properties, in the order in which they apply.
    pub fn properties(&self, item: u32) -> impl Iterator<Item = &RawBox> {
        let lists = self.associations.iter().flat_map(|all| &all.item_properties);
        let own = lists.filter(move |list| list.item_id == item).flat_map(|list| &list.associations);
        own.filter_map(|entry| self.properties.get(usize::from(entry.property_index).checked_sub(1)?))
    }

    pub fn property<T: Atom>(&self, item: u32) -> Decoded<T> {
        let found = self.properties(item).find(|property| property.kind == T::KIND);
        found.ok_or_else(|| format!("an item has no {} box", T::KIND))?.decode()
    }

    /// Each reference of one kind, as the item that it is from and the one that it is to.
    pub fn references(&self, kind: &[u8; 4]) -> impl Iterator<Item = (u32, u32)> {
        let kind = FourCC::new(kind);
        let lists = self.references.references.iter().filter(move |list| list.reference_type == kind);
        lists.flat_map(|list| list.to_item_ids.iter().map(|&to| (list.from_item_id, to)))
    }

    pub fn data(&self, item: u32) -> Decoded<Vec<u8>> {
        let location = self.locations.item_locations.iter().find(|location| location.item_id == item);
        let (location, mut data) = (location.ok_or("an item has no data")?, Vec::new());
        let whole_bytes = match (location.construction_method, location.data_reference_index) {
            (0, 0) => self.file_bytes,
            (1, _) => self.inline_data.len() as u64,
            _ => return Err("an item lies in another item or file".into()),
        };
        for extent in &location.extents {
            let start = location.base_offset.saturating_add(extent.offset);
            let bytes = if extent.length == 0 { whole_bytes.saturating_sub(start) } else { extent.length };
            if start.max(data.len() as u64).saturating_add(bytes) > whole_bytes {
                return Err("it is cut short".into());
            }
            let held_bytes = data.len();
            data.resize(held_bytes + bytes as usize, 0);
            if location.construction_method == 0 {
                self.file.read_exact_at(&mut data[held_bytes..], start)?;
            } else {
                data[held_bytes..].copy_from_slice(&self.inline_data[start as usize..][..bytes as usize]);
            }
        }
        Ok(data)
    }
}

/// The body of the `meta` box.
fn read_index(file: &mut BufReader<File>) -> Decoded<Vec<u8>> {
    while let Some(Header { kind, size: Some(size) }) = <Option<Header> as ReadFrom>::read_from(file)? {
        if kind != FourCC::new(b"meta") {
            file.seek_relative(size.try_into()?)?;
        } else if size <= INDEX_BYTES_MAX {
            let mut body = vec![0; size];
            file.read_exact(&mut body)?;
            return Ok(body);
        } else {
            return Err(format!("its index is past the limit of {} MiB", INDEX_BYTES_MAX >> 20).into());
        }
    }
    Err("it holds no still picture".into())
}
