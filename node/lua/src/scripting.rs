//! A node's scripts, libraries and interpreters.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use keelkv_engine::{Engine, Error, Libraries, Result};

use crate::interpreter::PATIENT_LOAD;
use crate::library::{Catalog, Library};
use crate::pool::Pool;
use crate::scripts::Scripts;
use crate::slow::{Kind, SlowScripts};

pub struct Scripting {
    pub scripts: Scripts,
    /// Changes only while no other command runs.
    pub catalog: ArcSwap<Catalog>,
    pub for_scripts: Pool,
    pub for_functions: Pool,
    pub slow: SlowScripts,
}

/// What a library may take while it loads.
#[derive(Clone, Copy)]
pub struct LoadLimits {
    pub timeout: Duration,
    pub memory_bytes: usize,
}

/// For INFO.
pub struct Usage {
    pub scripts: usize,
    pub script_bytes: usize,
    pub libraries: usize,
    pub library_bytes: usize,
    pub functions: usize,
    pub eval_vm_bytes: usize,
    pub function_vm_bytes: usize,
}

/// Gives the engine what the scripting commands need.
pub fn install(engine: &Engine) {
    let scripting = Arc::new(Scripting {
        scripts: Scripts::default(),
        catalog: ArcSwap::default(),
        for_scripts: Pool::new(Kind::Script, !engine.is_cluster()),
        for_functions: Pool::new(Kind::Function, !engine.is_cluster()),
        slow: SlowScripts::default(),
    });
    engine.provide(scripting.clone());
    engine.provide::<Arc<dyn Libraries>>(scripting);
}

pub fn usage(engine: &Engine) -> Usage {
    let scripting = Scripting::of(engine);
    let ((scripts, script_bytes), catalog) = (scripting.scripts.size(), scripting.catalog.load());
    Usage {
        scripts,
        script_bytes,
        libraries: catalog.libraries.len(),
        library_bytes: catalog.sources().map(Vec::len).sum(),
        functions: catalog.function_count(),
        eval_vm_bytes: scripting.for_scripts.used_bytes(),
        function_vm_bytes: scripting.for_functions.used_bytes(),
    }
}

impl Scripting {
    #[inline]
    pub fn of(engine: &Engine) -> &Self {
        engine.service::<Arc<Self>>()
    }

    /// Adds a library to `catalog`, which is of no use if that fails. Returns its name.
    pub fn load_into(
        &self,
        catalog: &mut Catalog,
        source: &[u8],
        replace: bool,
        limits: LoadLimits,
    ) -> Result<Vec<u8>> {
        let name = Library::name_in(source)?;
        if catalog.remove(&name) && !replace {
            return Err(Error::join(&[b"ERR Library '", &name, b"' already exists"]));
        }
        catalog.add(self.for_functions.with(|interpreter| {
            interpreter.load(name.clone(), source, limits.timeout, limits.memory_bytes)
        })?)?;
        Ok(name)
    }

    pub fn load_all(&self, sources: &[Vec<u8>], limits: LoadLimits) -> Result<Catalog> {
        let mut catalog = Catalog::default();
        for source in sources {
            self.load_into(&mut catalog, source, false, limits)?;
        }
        Ok(catalog)
    }

    pub fn set_catalog(&self, catalog: Catalog) {
        if catalog.libraries.is_empty() {
            self.for_functions.release();
        }
        self.catalog.store(Arc::new(catalog));
    }
}

impl LoadLimits {
    /// For libraries that have been accepted before. Refusing one now would lose it.
    pub const ACCEPTED: Self = Self { timeout: PATIENT_LOAD, memory_bytes: usize::MAX };
}

impl Libraries for Scripting {
    fn sources(&self) -> Vec<Vec<u8>> {
        self.catalog.load().sources().cloned().collect()
    }

    fn replace(&self, sources: &[Vec<u8>]) -> std::result::Result<(), String> {
        let catalog = self.load_all(sources, LoadLimits::ACCEPTED);
        self.set_catalog(catalog.map_err(|error| format!("a library does not load: {error}"))?);
        Ok(())
    }
}
