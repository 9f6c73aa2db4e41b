//! The key under which a page is stored.

/// A map's id and a page's number, both in LEB128.
#[derive(Clone, Copy)]
pub struct Address {
    bytes: [[u8; 16]; 2],
    len: usize,
}

/// The LEB128 form of `number`, least significant byte first, and how many bits it takes.
#[inline]
fn leb128(mut number: u64) -> (u128, u32) {
    let (mut form, mut bits) = (0, 0);
    while number >= 0x80 {
        form |= u128::from(number as u8 | 0x80) << bits;
        (number, bits) = (number >> 7, bits + 8);
    }
    (form | u128::from(number) << bits, bits + 8)
}

impl Address {
    /// The address of page `number` of the map `id`. It is put together in registers, since bytes that have just
    /// been stored singly are slow to hash.
    #[inline]
    pub fn new(id: u64, number: u64) -> Self {
        let ((id, id_bits), (number, number_bits)) = (leb128(id), leb128(number));
        let halves = [id | number << id_bits, number >> (u128::BITS - id_bits)];
        Self { bytes: halves.map(u128::to_le_bytes), len: (id_bits + number_bits) as usize / 8 }
    }
}

impl std::ops::Deref for Address {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes.as_flattened()[..self.len]
    }
}

#[test]
fn it_is_what_postcard_makes_of_the_two_numbers() {
    for numbers in [(0, 0), (127, 128), (1 << 44, 300), (u64::MAX, u64::MAX)] {
        assert_eq!(Address::new(numbers.0, numbers.1)[..], postcard::to_stdvec(&numbers).unwrap());
    }
}
