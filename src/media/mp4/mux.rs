//! The MP4 container: `ftyp`, one `mdat` with the frames and then the sound, and the index in `moov`.

use std::io::{self, Seek, SeekFrom, Write};

use mp4_atom::{self as mp4, Atom, Encode, esds};

use super::format::{Mp4Format, Tags};
use super::{aac, h264};

/// The resolution of the video track's clock. It is fine enough for an editor to cut and retime without rounding.
const TICKS_PER_FRAME: u32 = 1000;
/// BT.709 has this number in all three lists: colour primaries, transfer curves and matrices.
const BT709: u16 = 1;

/// Where a track's samples are in the file. In MP4, a sample is a frame or a packet of sound. Each gets a chunk of its
/// own, so that no chunk's size can exceed 32 bits.
#[derive(Default)]
struct SampleTable {
    offsets_bytes: Vec<u64>,
    sizes_bytes: Vec<u32>,
}

impl SampleTable {
    fn append(&mut self, file: &mut impl Write, end_bytes: &mut u64, sample: &[u8]) -> io::Result<()> {
        file.write_all(sample)?;
        self.offsets_bytes.push(*end_bytes);
        self.sizes_bytes.push(sample.len() as u32);
        *end_bytes += sample.len() as u64;
        Ok(())
    }

    fn count(&self) -> u32 {
        self.sizes_bytes.len() as u32
    }

    fn into_table(self, codec: mp4::Codec, durations: Vec<mp4::SttsEntry>) -> mp4::Stbl {
        let chunks = mp4::StscEntry { first_chunk: 1, samples_per_chunk: 1, sample_description_index: 1 };
        mp4::Stbl {
            stsd: mp4::Stsd { codecs: vec![codec] },
            stts: mp4::Stts { entries: durations },
            stsc: mp4::Stsc { entries: vec![chunks] },
            stsz: mp4::Stsz { samples: mp4::StszSamples::Different { sizes: self.sizes_bytes } },
            co64: Some(mp4::Co64 { entries: self.offsets_bytes }),
            ..Default::default()
        }
    }
}

pub struct Muxer<W> {
    file: W,
    format: Mp4Format,
    mdat_start_bytes: u64,
    end_bytes: u64,
    frames: SampleTable,
    /// MP4 numbers frames from 1.
    key_frame_numbers: Vec<u32>,
    parameter_sets: mp4::Avcc,
}

impl<W: Write + Seek> Muxer<W> {
    pub fn new(mut file: W, format: Mp4Format) -> io::Result<Self> {
        let compatible_brands = [b"isom", b"iso2", b"avc1", b"mp41"].map(Into::into).to_vec();
        write_box(&mut file, &mp4::Ftyp { major_brand: b"isom".into(), minor_version: 0, compatible_brands })?;
        let mdat_start_bytes = file.stream_position()?;
        write_mdat_header(&mut file, 0)?;
        let end_bytes = file.stream_position()?;
        let (frames, key_frame_numbers, parameter_sets) = Default::default();
        Ok(Self { file, format, mdat_start_bytes, end_bytes, frames, key_frame_numbers, parameter_sets })
    }

    pub fn frames(&self) -> u32 {
        self.frames.count()
    }

    pub fn write_frame(&mut self, frame: h264::EncodedFrame) -> io::Result<()> {
        if self.frames() == 0 {
            self.parameter_sets =
                mp4::Avcc::new(&frame.sequence_parameters, &frame.picture_parameters).map_err(io::Error::other)?;
        }
        self.frames.append(&mut self.file, &mut self.end_bytes, &frame.sample)?;
        if frame.is_key {
            self.key_frame_numbers.push(self.frames());
        }
        Ok(())
    }

    /// Leaves a hole in the file, so that a test can pass 4 GiB without filling the disk.
    #[cfg(test)]
    pub fn leave_hole(&mut self, bytes: i64) {
        self.end_bytes = self.file.seek(SeekFrom::Current(bytes)).unwrap();
    }

    pub fn finish(mut self, sound_packets: &[Vec<u8>], tags: Option<&Tags>) -> io::Result<W> {
        let mut packets = SampleTable::default();
        for packet in sound_packets {
            packets.append(&mut self.file, &mut self.end_bytes, packet)?;
        }
        self.file.seek(SeekFrom::Start(self.mdat_start_bytes))?;
        write_mdat_header(&mut self.file, self.end_bytes - self.mdat_start_bytes)?;
        self.file.seek(SeekFrom::Start(self.end_bytes))?;

        // The movie's clock ticks once a sound sample, which makes the edit list exact.
        let clip_samples = self.format.samples_in(self.frames());
        let mvhd = mp4::Mvhd {
            timescale: self.format.sample_rate_hz,
            duration: clip_samples,
            rate: 1.into(),
            volume: 1.into(),
            next_track_id: 3,
            ..Default::default()
        };
        let trak = vec![
            picture_track(self.format, clip_samples, self.frames, self.key_frame_numbers, self.parameter_sets),
            sound_track(self.format.sample_rate_hz, clip_samples, packets),
        ];
        let mut index = Vec::new();
        mp4::Moov { mvhd, trak, ..Default::default() }.encode_body(&mut index).map_err(io::Error::other)?;
        let user_data = tags.map(user_data).transpose()?.unwrap_or_default();
        self.file.write_all(&raw_box(b"moov", &[&index, &user_data])?)?;
        self.file.flush()?;
        Ok(self.file)
    }
}

fn write_box(file: &mut impl Write, contents: &impl Encode) -> io::Result<()> {
    let mut bytes = Vec::new();
    contents.encode(&mut bytes).map_err(io::Error::other)?;
    file.write_all(&bytes)
}

fn raw_box(kind: &[u8; 4], parts: &[&[u8]]) -> io::Result<Vec<u8>> {
    const HEADER_BYTES: usize = 8;
    let box_bytes = HEADER_BYTES + parts.iter().map(|part| part.len()).sum::<usize>();
    let size = u32::try_from(box_bytes).map_err(io::Error::other)?.to_be_bytes();
    Ok([&[&size[..], kind], parts].concat().concat())
}

/// Encodes the tags as iTunes items. The boxes are built here because `mp4::Ilst` has no field for a comment.
fn user_data(tags: &Tags) -> io::Result<Vec<u8>> {
    const VERSION_AND_FLAGS: [u8; 4] = [0; 4];
    const UTF8_TYPE: [u8; 4] = 1_u32.to_be_bytes();
    const ANY_LOCALE: [u8; 4] = [0; 4];
    let item = |kind, text: &str| raw_box(kind, &[&raw_box(b"data", &[&UTF8_TYPE, &ANY_LOCALE, text.as_bytes()])?]);
    let prompt = item(b"desc", &tags.prompt)?;
    let settings = item(b"\xa9cmt", &tags.settings_json)?;
    let encoder = item(b"\xa9too", &tags.encoder)?;
    let items = raw_box(b"ilst", &[&prompt, &settings, &encoder])?;
    let mut handler = Vec::new();
    write_box(&mut handler, &mp4::Hdlr { handler: b"mdir".into(), ..Default::default() })?;
    raw_box(b"udta", &[&raw_box(b"meta", &[&VERSION_AND_FLAGS, &handler, &items])?])
}

/// Always writes the 64-bit form, because room for the header is reserved before the size is known.
fn write_mdat_header(file: &mut impl Write, box_bytes: u64) -> io::Result<()> {
    file.write_all(b"\0\0\0\x01mdat")?;
    file.write_all(&box_bytes.to_be_bytes())
}

/// Builds the parts that the picture and sound tracks have in common.
fn track(track_id: u32, clip_samples: u64, ticks_per_second: u32, stbl: mp4::Stbl) -> mp4::Trak {
    let ticks = stbl.stts.entries.iter().map(|run| u64::from(run.sample_count) * u64::from(run.sample_delta)).sum();
    let mdhd = mp4::Mdhd { timescale: ticks_per_second, duration: ticks, language: "und".into(), ..Default::default() };
    let in_this_file = mp4::Dref { entries: vec![mp4::DrefEntry::Url(mp4::Url::default())] };
    let minf = mp4::Minf { dinf: mp4::Dinf { dref: in_this_file }, stbl, ..Default::default() };
    mp4::Trak {
        tkhd: mp4::Tkhd { track_id, duration: clip_samples, enabled: true, in_movie: true, ..Default::default() },
        mdia: mp4::Mdia { mdhd, minf, ..Default::default() },
        ..Default::default()
    }
}

fn picture_track(
    format: Mp4Format,
    clip_samples: u64,
    frames: SampleTable,
    key_frame_numbers: Vec<u32>,
    avcc: mp4::Avcc,
) -> mp4::Trak {
    let (width, height) = (format.width as u16, format.height as u16);
    let codec = mp4::Codec::Avc1(mp4::Avc1 {
        visual: mp4::Visual { data_reference_index: 1, width, height, ..Default::default() },
        avcc,
        colr: Some(mp4::Colr::Nclx {
            colour_primaries: BT709,
            transfer_characteristics: BT709,
            matrix_coefficients: BT709,
            full_range_flag: false,
        }),
        pasp: Some(mp4::Pasp { h_spacing: 1, v_spacing: 1 }),
        ..Default::default()
    });
    let durations = vec![mp4::SttsEntry { sample_count: frames.count(), sample_delta: TICKS_PER_FRAME }];
    let mut table = frames.into_table(codec, durations);
    table.stss = Some(mp4::Stss { entries: key_frame_numbers });

    let mut track = track(1, clip_samples, format.frames_per_second * TICKS_PER_FRAME, table);
    (track.tkhd.width, track.tkhd.height) = (width.into(), height.into());
    track.mdia.hdlr.handler = b"vide".into();
    track.mdia.minf.vmhd = Some(mp4::Vmhd::default());
    track
}

fn sound_track(sample_rate_hz: u32, clip_samples: u64, packets: SampleTable) -> mp4::Trak {
    let packet_count = packets.count();
    // The last packet is declared short, so that its padding does not outlast the picture.
    let last_packet_samples = ((clip_samples - 1) % u64::from(aac::SAMPLES_PER_PACKET)) as u32 + 1;
    let durations = vec![
        mp4::SttsEntry { sample_count: packet_count - 1, sample_delta: aac::SAMPLES_PER_PACKET },
        mp4::SttsEntry { sample_count: 1, sample_delta: last_packet_samples },
    ];
    let codec = sound_codec(sample_rate_hz, packets.sizes_bytes.iter().copied().max().unwrap_or(0));
    let mut table = packets.into_table(codec, durations);

    // The roll group tells a player that each packet needs the one before, so that it decodes the priming packet.
    let grouping_type = b"roll".into();
    let one_back = mp4::AnySampleGroupEntry::UnknownGroupingType(grouping_type, (-1_i16).to_be_bytes().to_vec());
    table.sgpd.push(mp4::Sgpd {
        grouping_type,
        default_length: Some(2),
        default_group_description_index: None,
        static_group_description: false,
        static_mapping: false,
        essential: false,
        entries: vec![mp4::SgpdEntry { description_length: None, entry: one_back }],
    });
    let entries = vec![mp4::SbgpEntry { sample_count: packet_count, group_description_index: 1 }];
    table.sbgp.push(mp4::Sbgp { grouping_type, grouping_type_parameter: None, entries });

    let mut track = track(2, clip_samples, sample_rate_hz, table);
    let after_delay = mp4::ElstEntry {
        segment_duration: clip_samples,
        media_time: Some(aac::DELAY_SAMPLES.into()),
        media_rate: 1.into(),
    };
    track.edts = Some(mp4::Edts { elst: Some(mp4::Elst { entries: vec![after_delay] }) });
    track.tkhd.volume = 1.into();
    track.mdia.hdlr.handler = b"soun".into();
    track.mdia.minf.smhd = Some(mp4::Smhd::default());
    track
}

fn sound_codec(sample_rate_hz: u32, largest_packet_bytes: u32) -> mp4::Codec {
    const MPEG4_AUDIO_OBJECT: u8 = 0x40;
    const AUDIO_STREAM: u8 = 5;
    let raw = rusty_aac::audio_specific_config_bytes(sample_rate_hz, 2);
    let dec_config = esds::DecoderConfig {
        object_type_indication: MPEG4_AUDIO_OBJECT,
        stream_type: AUDIO_STREAM,
        buffer_size_db: largest_packet_bytes.try_into().unwrap_or_default(),
        max_bitrate: aac::BITS_PER_SECOND,
        dec_specific: Some(esds::DecoderSpecific { raw, ..Default::default() }),
        ..Default::default()
    };
    let sample_rate = (sample_rate_hz as u16).into();
    mp4::Codec::Mp4a(mp4::Mp4a {
        audio: mp4::Audio { data_reference_index: 1, channel_count: 2, sample_size: 16, sample_rate },
        esds: mp4::Esds { es_desc: esds::EsDescriptor { dec_config, ..Default::default() } },
        btrt: None,
        taic: None,
    })
}
