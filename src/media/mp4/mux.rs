//! The MP4 container: `ftyp`, the index in `moov`, and one `mdat` in which frames and sound take turns. A player can
//! start such a file while the rest of it downloads.
//!
//! In MP4, a sample is a frame or a packet of sound, and a chunk is a run of one track's samples.

use std::io;

use mp4_atom::{self as mp4, Atom, Encode, esds};

use super::boxes::raw_box;
use super::chapters::{self, Chapter};
use super::format::Mp4Format;
use super::scratch::Extent;
use super::tags::Tags;
use super::times::FrameTimes;
use super::{aac, h264, level};

/// The resolution of the video track's clock. It is fine enough for an editor to cut and retime without rounding.
const TICKS_PER_FRAME: u32 = 1000;
/// BT.709 has this number in all three lists: colour primaries, transfer curves and matrices.
const BT709: u16 = 1;
const CHUNKS_PER_SECOND: u32 = 2;

/// What the index says of a clip, and where its samples wait.
pub struct Movie {
    pub format: Mp4Format,
    /// The frames' times, if they are not those of the format's rate.
    pub times: Option<FrameTimes>,
    pub chapters: Vec<Chapter>,
    pub frames: Vec<Extent>,
    pub packets: Vec<Extent>,
    /// The key frames, which MP4 numbers from 1.
    key_frame_numbers: Vec<u32>,
    sequence_parameters: Vec<u8>,
    picture_parameters: Vec<u8>,
}

impl Movie {
    pub fn new(format: Mp4Format) -> Self {
        Self {
            format,
            times: None,
            chapters: Vec::new(),
            frames: Vec::new(),
            packets: Vec::new(),
            key_frame_numbers: Vec::new(),
            sequence_parameters: Vec::new(),
            picture_parameters: Vec::new(),
        }
    }

    pub fn add_frame(&mut self, sample: Extent, frame: h264::FrameInfo) {
        if self.frames.is_empty() {
            (self.sequence_parameters, self.picture_parameters) = (frame.sequence_parameters, frame.picture_parameters);
        }
        self.frames.push(sample);
        if frame.is_key {
            self.key_frame_numbers.push(self.frames.len() as u32);
        }
    }

    /// The length of the picture, in samples of sound.
    pub fn samples(&self) -> u64 {
        self.samples_before(self.frames.len())
    }

    fn samples_before(&self, frame: usize) -> u64 {
        match &self.times {
            Some(times) => times.samples_before(frame, self.format.sample_rate_hz),
            None => self.format.samples_in(frame as u32),
        }
    }

    /// All that comes before the first frame in the file. It ends with the chapters' titles.
    pub fn header(&self, tags: &Tags) -> io::Result<Vec<u8>> {
        let user_data = tags.user_data()?;
        // Chunk offsets always have 64 bits, so the header's size does not depend on them.
        let header_bytes = self.header_for(0, &user_data)?.len();
        self.header_for(header_bytes as u64, &user_data)
    }

    pub fn samples_in_file_order(&self) -> impl Iterator<Item = Extent> {
        self.chunks().flatten().flatten().copied()
    }

    /// Each chunk of frames, with the chunk of sound that plays with it. Only the last one's sound can be empty.
    fn chunks(&self) -> impl Iterator<Item = [&[Extent]; 2]> {
        let packets_before = |frame: usize| match frame {
            0 => 0,
            _ => (self.samples_before(frame) + u64::from(aac::DELAY_SAMPLES)).div_ceil(aac::SAMPLES_PER_PACKET.into())
                as usize,
        };
        let chunk_frames = self.format.frames_per_second.div_ceil(CHUNKS_PER_SECOND) as usize;
        self.frames.chunks(chunk_frames).zip((0..).step_by(chunk_frames)).map(move |(frames, first)| {
            [frames, &self.packets[packets_before(first)..packets_before(first + frames.len())]]
        })
    }

    fn header_for(&self, first_sample_offset_bytes: u64, user_data: &[u8]) -> io::Result<Vec<u8>> {
        let mut tables = [(); 2].map(|()| SampleTable::default());
        let mut end_bytes = first_sample_offset_bytes;
        for chunks in self.chunks() {
            tables.iter_mut().zip(chunks).for_each(|(table, chunk)| table.add_chunk(chunk, &mut end_bytes));
        }
        let [frames, packets] = tables;
        let mut sequence_parameters = self.sequence_parameters.clone();
        let frames_per_second =
            self.times.as_ref().map_or(self.format.frames_per_second, FrameTimes::frames_per_second);
        level::raise_to_fit(&mut sequence_parameters, Mp4Format { frames_per_second, ..self.format }, &self.frames);
        let avcc = mp4::Avcc::new(&sequence_parameters, &self.picture_parameters).map_err(io::Error::other)?;

        // The movie's clock ticks once a sound sample, which makes the edit list exact.
        let mvhd = mp4::Mvhd {
            timescale: self.format.sample_rate_hz,
            duration: self.samples(),
            rate: 1.into(),
            volume: 1.into(),
            next_track_id: if self.chapters.is_empty() { 3 } else { 4 },
            ..Default::default()
        };
        let (mut index, mut picture) = (Vec::new(), Vec::new());
        mvhd.encode(&mut index).map_err(io::Error::other)?;
        picture_track(self, frames, avcc).encode_body(&mut picture).map_err(io::Error::other)?;
        if !self.chapters.is_empty() {
            picture.extend(chapters::reference()?);
        }
        index.extend(raw_box(b"trak", &[&picture])?);
        sound_track(self.format.sample_rate_hz, self.samples(), packets)
            .encode(&mut index)
            .map_err(io::Error::other)?;
        let titles = self.chapters.iter().map(Chapter::sample).collect::<io::Result<Vec<_>>>()?.concat();
        if !self.chapters.is_empty() {
            let frames = self.chapters.iter().map(|chapter| chapter.first_frame as usize).chain([self.frames.len()]);
            let edges = Vec::from_iter(frames.map(|frame| self.samples_before(frame)));
            let offset_bytes = first_sample_offset_bytes.saturating_sub(titles.len() as u64);
            index.extend(chapters::track(&self.chapters, &edges, self.format.sample_rate_hz, offset_bytes)?);
        }

        let mut header = Vec::new();
        let compatible_brands = [b"isom", b"iso2", b"avc1", b"mp41"].map(Into::into).to_vec();
        let file_type = mp4::Ftyp { major_brand: b"isom".into(), minor_version: 0, compatible_brands };
        file_type.encode(&mut header).map_err(io::Error::other)?;
        header.extend(raw_box(b"moov", &[&index, user_data])?);
        let media_bytes = titles.len() + (end_bytes - first_sample_offset_bytes) as usize;
        mp4::Header { kind: b"mdat".into(), size: Some(media_bytes) }.encode(&mut header).map_err(io::Error::other)?;
        header.extend(titles);
        Ok(header)
    }
}

/// Where one track's samples are in the file.
#[derive(Default)]
struct SampleTable {
    sizes_bytes: Vec<u32>,
    chunk_offsets_bytes: Vec<u64>,
    /// An entry for each chunk that has another number of samples than the one before.
    chunk_lengths: Vec<mp4::StscEntry>,
}

impl SampleTable {
    fn add_chunk(&mut self, samples: &[Extent], end_bytes: &mut u64) {
        if samples.is_empty() {
            return;
        }
        self.chunk_offsets_bytes.push(*end_bytes);
        let (first_chunk, samples_per_chunk) = (self.chunk_offsets_bytes.len() as u32, samples.len() as u32);
        if self.chunk_lengths.last().is_none_or(|last| last.samples_per_chunk != samples_per_chunk) {
            self.chunk_lengths.push(mp4::StscEntry { first_chunk, samples_per_chunk, sample_description_index: 1 });
        }
        self.sizes_bytes.extend(samples.iter().map(|sample| sample.size_bytes));
        *end_bytes += samples.iter().map(|sample| u64::from(sample.size_bytes)).sum::<u64>();
    }

    fn count(&self) -> u32 {
        self.sizes_bytes.len() as u32
    }

    fn into_table(self, codec: mp4::Codec, durations: Vec<mp4::SttsEntry>) -> mp4::Stbl {
        mp4::Stbl {
            stsd: mp4::Stsd { codecs: vec![codec] },
            stts: mp4::Stts { entries: durations },
            stsc: mp4::Stsc { entries: self.chunk_lengths },
            stsz: mp4::Stsz { samples: mp4::StszSamples::Different { sizes: self.sizes_bytes } },
            co64: Some(mp4::Co64 { entries: self.chunk_offsets_bytes }),
            ..Default::default()
        }
    }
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

fn picture_track(movie: &Movie, frames: SampleTable, avcc: mp4::Avcc) -> mp4::Trak {
    let format = movie.format;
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
    let mut durations = vec![mp4::SttsEntry { sample_count: frames.count(), sample_delta: TICKS_PER_FRAME }];
    let mut ticks_per_second = format.frames_per_second * TICKS_PER_FRAME;
    if let Some(times) = &movie.times {
        let ticks = Vec::from_iter(times.durations_ticks());
        let runs =
            ticks.chunk_by(u32::eq).map(|run| mp4::SttsEntry { sample_count: run.len() as u32, sample_delta: run[0] });
        (durations, ticks_per_second) = (runs.collect(), times.ticks_per_second);
    }
    let mut table = frames.into_table(codec, durations);
    table.stss = Some(mp4::Stss { entries: movie.key_frame_numbers.clone() });

    let mut track = track(1, movie.samples(), ticks_per_second, table);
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
