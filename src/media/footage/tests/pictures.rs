use image::codecs::{jpeg::JpegEncoder, png::PngEncoder, webp::WebPEncoder};
use image::{ExtendedColorType as Color, ImageEncoder, ImageFormat};

use super::{Folder, assert_refused, position};
use crate::media::footage::{Filter, Picture};

const FORMATS: [ImageFormat; 3] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP];

fn encode(format: ImageFormat, pixels: &[u8], [width, height]: [u32; 2], color: Color, exif: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    macro_rules! write_with {
        ($encoder:expr) => {{
            let mut encoder = $encoder;
            encoder.set_exif_metadata(exif.to_vec()).unwrap();
            encoder.write_image(pixels, width, height, color).unwrap()
        }};
    }
    match format {
        ImageFormat::Png => write_with!(PngEncoder::new(&mut bytes)),
        ImageFormat::Jpeg => write_with!(JpegEncoder::new_with_quality(&mut bytes, 100)),
        _ => write_with!(WebPEncoder::new_lossless(&mut bytes)),
    }
    bytes
}

fn read(bytes: &[u8]) -> (Picture, bool) {
    let folder = Folder::new();
    let path = folder.write("picture", bytes);
    let (picture, is_transparent) = Picture::read(&path).unwrap();
    assert_eq!(Picture::size_of(&path).unwrap(), picture.size);
    (picture, is_transparent)
}

fn noise(size: [u32; 2]) -> Picture {
    Picture { size, rgb: (0..size[0] * size[1] * 3).map(|index| (index * index * 37) as u8).collect() }
}

#[test]
fn the_contents_decide_the_format() {
    let folder = Folder::new();
    for format in FORMATS {
        let bytes = encode(format, &[200, 100, 50].repeat(6), [3, 2], Color::Rgb8, &[]);
        for name in ["a.png", "a.JPG", "a.webp", "a.txt"] {
            let (picture, is_transparent) = Picture::read(&folder.write(name, &bytes)).unwrap();
            assert_eq!((picture.size, is_transparent), ([3, 2], false));
            assert!(picture.rgb.iter().zip([200, 100, 50].repeat(6)).all(|(a, b)| a.abs_diff(b) <= 1), "{format:?}");
        }
    }
}

#[test]
fn exif_turns_pictures_upright() {
    let orders = ["012345", "210543", "543210", "345012", "031425", "304152", "524130", "251403"];
    for (tag, order) in (1..).zip(orders) {
        let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[tag], &[0; 7]].concat();
        let prefixed = (ImageFormat::WebP, [&b"Exif\0\0"[..], &exif].concat());
        for (format, exif) in FORMATS.map(|format| (format, exif.clone())).into_iter().chain([prefixed]) {
            let (picture, _) = read(&encode(format, &[20, 60, 100, 140, 180, 220], [3, 2], Color::L8, &exif));
            assert_eq!(picture.size, if tag < 5 { [3, 2] } else { [2, 3] });
            let found: String = picture.rgb.iter().step_by(3).map(|level| (level / 40).to_string()).collect();
            assert_eq!(found, order, "{format:?}, orientation {tag}");
        }
    }
}

#[test]
fn a_pngs_exif_may_follow_its_pixels() {
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let early = encode(ImageFormat::Png, &noise([3, 2]).rgb, [3, 2], Color::Rgb8, exif);
    // A chunk has its length before its name, and a checksum after its data.
    let (mut late, start, end) = (early.clone(), position(&early, b"eXIf") - 4, position(&early, b"IEND") - 4);
    late[start..end].rotate_left(12 + exif.len());
    assert!(position(&late, b"eXIf") > position(&late, b"IDAT"));
    assert_eq!((read(&late).0.size, read(&late)), ([2, 3], read(&early)));
}

#[test]
fn grey_and_deep_pixels_become_rgb_and_transparent_ones_lie_over_white() {
    let deep = |samples: &[u16]| samples.iter().flat_map(|sample| sample.to_ne_bytes()).collect();
    for (color, pixel, rgb, is_transparent) in [
        (Color::L8, vec![7], [7, 7, 7], false),
        (Color::La8, vec![7, 254], [8, 8, 8], true),
        (Color::Rgba8, vec![1, 2, 3, 0], [255, 255, 255], true),
        (Color::Rgba8, vec![1, 2, 3, 255], [1, 2, 3], false),
        (Color::L16, deep(&[0x8000]), [128, 128, 128], false),
        (Color::Rgb16, deep(&[0x01FF, 0xFE00, 0xFFFF]), [1, 254, 255], false),
        (Color::Rgba16, deep(&[0x100, 0x200, 0x300, 0x8000]), [128, 128, 129], true),
    ] {
        let expected = (Picture { size: [1, 1], rgb: rgb.to_vec() }, is_transparent);
        assert_eq!(read(&encode(ImageFormat::Png, &pixel, [1, 1], color, &[])), expected, "{color:?}");
    }
    let (picture, is_transparent) = read(&encode(ImageFormat::WebP, &[1, 2, 3, 9], [1, 1], Color::Rgba8, &[]));
    assert_eq!((picture.rgb, is_transparent), (vec![246, 246, 246], true));
}

#[test]
fn a_palette_may_have_a_transparent_entry() {
    let png = "89504e470d0a1a0a0000000d4948445200000002000000010103000000ceecedc900000006504c54450a141e28323cd51bb4e9\
               0000000274524e53ff00e5b7304a0000000a49444154789c63700000004200412937f4ef0000000049454e44ae426082";
    let (picture, is_transparent) = read(&hex::decode(png).unwrap());
    assert_eq!((picture.rgb, is_transparent), (vec![10, 20, 30, 255, 255, 255], true));
}

#[test]
fn cmyk_matches_pillow() {
    let quantisers = "01".repeat(64);
    let jpeg = format!(
        "ffd8ffee000e41646f626500640000000000ffdb004300{quantisers}ffc000140800080008044311004d11005911004b1100\
         ffc4001500010100000000000000000000000000000a08ffc40014100100000000000000000000000000000000\
         ffda000e0443004d0059004b00003f0036eb60fe09a1ffd9"
    );
    assert_eq!(read(&hex::decode(jpeg).unwrap()).0.rgb, [44, 125, 205].repeat(64));
}

#[test]
fn the_header_decides_the_pixel_limit() {
    let folder = Folder::new();
    let claiming = |width: u16, height: u16| {
        let mut bytes = encode(ImageFormat::Jpeg, &[0], [1, 1], Color::L8, &[]);
        let at = position(&bytes, b"\xFF\xC0") + 5;
        bytes[at..at + 4].copy_from_slice(&[height.to_be_bytes(), width.to_be_bytes()].concat());
        folder.write("huge.jpg", &bytes[..bytes.len() - 2])
    };
    assert_eq!(Picture::size_of(&claiming(12_000, 9000)).unwrap(), [12_000, 9000]);
    let path = claiming(16_320, 12_240);
    assert_refused(Picture::size_of(&path), &path, "120 megapixels");
    assert_refused(Picture::read(&path), &path, "120 megapixels");
}

#[test]
fn bad_pictures_are_explained() {
    let folder = Folder::new();
    for (bytes, words) in [
        (&b"\0\0\0\x18ftypheic\0\0\0\0"[..], "cut short"),
        (b"GIF89a", "GIF"),
        (b"II*\0", "TIFF"),
        (b"\xFF\x0A", "JPEG XL"),
        (b"words", "not a picture"),
        (b"", "not a picture"),
    ] {
        let path = folder.write("a.jpg", bytes);
        assert_refused(Picture::read(&path), &path, words);
    }
    for format in FORMATS {
        let bytes = encode(format, &noise([40, 40]).rgb, [40, 40], Color::Rgb8, &[]);
        let path = folder.write("truncated", &bytes[..bytes.len() / 2]);
        assert_refused(Picture::read(&path), &path, "cannot be decoded");
    }
    let (path, missing) = (folder.0.path(), folder.0.path().join("missing.png"));
    assert_refused(Picture::read(path), path, "ordinary file");
    assert_refused(Picture::read(&missing), &missing, "check the path");
}

#[test]
fn lanczos_matches_pillow() {
    let expected = [93, 43, 160, 126, 117, 127, 150, 96, 148, 89, 122, 53, 141, 138, 174, 173, 63, 144];
    assert_eq!(noise([5, 4]).resized([3, 2], Filter::Lanczos).rgb, expected);
    assert_eq!(noise([50, 40]).resized([71, 23], Filter::Lanczos).rgb.into_iter().map(u32::from).sum::<u32>(), 585_726);
    assert_eq!(noise([5, 4]).resized([5, 4], Filter::Lanczos), noise([5, 4]));
}

#[test]
fn bicubic_matches_torchvision() {
    let expected = [94, 45, 160, 125, 116, 127, 150, 96, 144, 87, 122, 53, 140, 139, 171, 173, 60, 141];
    assert_eq!(noise([5, 4]).resized([3, 2], Filter::Bicubic).rgb, expected);
    // Pillow's finer weights give 585,818.
    assert_eq!(noise([50, 40]).resized([71, 23], Filter::Bicubic).rgb.into_iter().map(u32::from).sum::<u32>(), 586_353);
}

#[test]
fn covering_matches_diffusers() {
    // The scaled width of 2.5 rounds to even.
    assert_eq!(noise([5, 4]).covering([2, 2]).rgb, [102, 71, 145, 144, 109, 138, 106, 134, 97, 165, 91, 164]);
    assert_eq!(noise([5, 4]).covering([1, 3]).rgb, [112, 75, 139, 162, 127, 116, 76, 85, 134]);
    assert_eq!(noise([5, 4]).covering([7, 1]).rgb[..9], [117, 31, 172, 175, 5, 189, 229, 112, 166]);
    let strip = Picture { size: [1, 1_000_000], rgb: vec![9; 3_000_000] };
    assert_eq!(strip.covering([256, 2]).rgb, [9; 256 * 2 * 3]);
}
