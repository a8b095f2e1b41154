use std::{ffi::CString, os::raw::c_char, ptr};

use crate::error::{c_text, refuse};
use crate::{sys, Result};

const MAX_DEPTH: usize = 16;

/// A JSON value, such as a diffusers `config.json`. Read the file with the parser of your choice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Config {
    Null,
    /// A string, a number or a boolean, without quotes.
    Text(String),
    List(Vec<Config>),
    Object(Vec<(String, Config)>),
}

impl Config {
    pub fn object<'a>(entries: impl IntoIterator<Item = (&'a str, Config)>) -> Self {
        Self::Object(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }
}

macro_rules! texts {
    ($($type:ty),*) => {$(
        impl From<$type> for Config {
            fn from(value: $type) -> Self {
                Self::Text(value.to_string())
            }
        }
    )*};
}
texts!(&str, String, bool, i32, i64, usize, f64);

impl<T: Into<Config>, const N: usize> From<[T; N]> for Config {
    fn from(items: [T; N]) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

/// Holds what a lowered config points to.
#[derive(Default)]
pub(super) struct Lowered {
    texts: Vec<CString>,
    lists: Vec<Vec<sys::ht_vae_config>>,
}

impl Lowered {
    pub fn value(&mut self, config: &Config, depth: usize) -> Result<sys::ht_vae_config> {
        if depth > MAX_DEPTH {
            return refuse(format!(
                "config is nested more than {MAX_DEPTH} deep, which no VAE's is"
            ));
        }
        let mut items = Vec::new();
        match config {
            Config::Null => return Ok(Default::default()),
            Config::Text(text) => {
                return Ok(sys::ht_vae_config { text: self.text(text)?, ..Default::default() })
            }
            Config::List(values) => {
                for value in values {
                    items.push(self.value(value, depth + 1)?);
                }
            }
            Config::Object(entries) => {
                for (key, value) in entries {
                    let key = self.text(key)?;
                    items.push(sys::ht_vae_config { key, ..self.value(value, depth + 1)? });
                }
            }
        }
        // Even an empty Vec's address is not null, as C needs.
        let (first, count) = (items.as_ptr(), items.len() as i64);
        self.lists.push(items);
        Ok(sys::ht_vae_config { key: ptr::null(), text: ptr::null(), items: first, count })
    }

    fn text(&mut self, text: &str) -> Result<*const c_char> {
        self.texts.push(c_text("a text of the config", text)?);
        Ok(self.texts[self.texts.len() - 1].as_ptr())
    }
}
