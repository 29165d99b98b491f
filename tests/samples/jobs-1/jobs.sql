BEGIN TRANSACTION;
CREATE TABLE jobs (
    created INTEGER PRIMARY KEY,  -- microseconds since 1970
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    idempotency_key TEXT,
    digest TEXT,  -- of the body that came with that key
    summary TEXT NOT NULL,  -- JSON
    status TEXT NOT NULL DEFAULT 'queued',
    tries INTEGER NOT NULL DEFAULT 0,
    outcome TEXT NOT NULL DEFAULT '{}',  -- JSON
    expires REAL,
    bytes INTEGER NOT NULL  -- until the job ends, with its request and the most that its pictures can take
);
INSERT INTO "jobs" VALUES(1798622448382945,'e1aec0c71fec79b645c18834','anonymous','first','1a3c2f28b62f21f241a1e6626ad8227766e52592d7c671a72f2a6c316a534f56','{"model": "demo", "prompt": "a red circle", "negative_prompt": "", "width": 32, "height": 32, "seed": 7, "count": 1}','done',1,'{"ended": 1798622449.455343, "notes": ["This is the demo model, a toy that draws coloured shapes. For real pictures, name a model with -m: a checkpoint file, a diffusers folder or a Hugging Face id.", "Pass 1, 32x32, 1 image, up to 75 tokens: no engine is built, so default kernels run.\nTo tune for it: POST /impasto/v1/builds {\"models\": [], \"profiles\": [\"name=32x32,size=32,batch=1,tokens=75:75:150\"]}"], "error": null}',NULL,2394);
INSERT INTO "jobs" VALUES(1798622450751493,'b93399da2e38d933fc85cc70','anonymous',NULL,NULL,'{"model": "demo", "prompt": "a red circle", "negative_prompt": "", "width": 32, "height": 32, "seed": 8, "count": 1}','queued',0,'{}',NULL,7819);
CREATE TABLE pictures (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    file TEXT NOT NULL,
    parameters TEXT NOT NULL,  -- JSON
    bytes INTEGER NOT NULL,
    PRIMARY KEY (job, number)
);
INSERT INTO "pictures" VALUES(1798622448382945,0,'2026-12-30/092048-e1aec0c7-7.png','"a red circle\nSteps: 1, Sampler: Euler, Schedule type: Normal, CFG scale: 7, Seed: 7, Size: 32x32, Model: demo, RNG: NV, Precision: f32, Version: Impasto 0.1.0"',1254);
CREATE TABLE requests (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, body TEXT NOT NULL);
INSERT INTO "requests" VALUES(1798622450751493,'{"prompt": "a red circle", "seed": 8, "steps": 1, "width": 32, "height": 32, "override_settings": {"sd_vae": "Automatic", "forge_additional_modules": [], "CLIP_stop_at_last_layers": 2, "randn_source": "GPU", "eta_noise_seed_delta": 0, "eta_ancestral": 1, "eta_ddim": 0, "sd_noise_schedule": "Default", "live_previews_enable": true, "show_progress_every_n_steps": 10, "show_progress_type": "Approx cheap", "sd_vae_decode_method": "Full", "img2img_color_correction": false}, "init_images": ["iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAIAAAD8GO2jAAACgUlEQVR4nH1W23bDIAyDYSD9/39dLoSwBzU6qmmmh52uY5JljO24bdu+7/gJHMdxHEdrrbV2nmfvvfd+Xdd1XWOMEEKM8eeG3Sil5JxLKfXGsiy1VgPptm3UOG5AABoQCDfAnlICe875PM9SioYSYwwh2PaJJxPOQYwxpaQCpRSe5LExhjH8WYMC53n+IwB2ZhJngLfAV43ZxBgDWcIduPzwDNlxzHi3TxrnDXfJDD/nPMfOQjCwfNXgbT8JgL2UognUAyklOwROQy+DKcYFoEC/hq/+UkrWWiO7aqzryuxpLbFGXfhk1+oyM2sCtbLvOzVoggKgYOHPN09OQ36dDGOnBkyQC/lxnrRwWd/We2edqA+nARPINcN37AgcPOS0fuMUOCvU6L2HEFA/+Oyo+SAIuwSUwQeVWdcVJkIICB/sTPdMDc4PAbxVKNEWkwYfIYRSChKFN0yumWqMYajfMQa/4md11lrb9/339/fdYcxcpOR1+Anf4BrW/Kd/DjgYunb8BOeJPhxkJoSAJ5ZS0mP4rzjB3AmFa/fIzBgj51xrhQz6AaD/Sz3TN0KAVHs9qlPLtNaKMYmTT0rm2NnCSM3XpLWv4xcy7D307ZuSUs/sZoaK5K8wQZRS1JBG7Nl1dvOtshdxXrodQjNGfFDr1FZ2Pld+CYEnE+oj52zgRdTzWuDCdwKoXW5BWITwDZU+No55aoNIFwttn7Q+axD2tHGQXcfZ09AH6XJDM2a1VjeyXRJ0uXMCagI+nEat9S0wbxw6m5g9nY5cTL8mihpWa31id/svuiOOUWA24TRsWRb0u/BtcLvld14dIYBychqv1+vtgC3XzW4nQAfsjCrgTBB/pkEy80YGuOwAAAAASUVORK5CYII="], "model": "demo", "variant": null}');
CREATE TABLE usage (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
INSERT INTO "usage" VALUES('anonymous',10213);
CREATE INDEX by_owner ON jobs (owner);
CREATE INDEX by_status ON jobs (status, owner);
CREATE UNIQUE INDEX by_key ON jobs (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX by_expiry ON jobs (expires) WHERE expires IS NOT NULL;
CREATE TRIGGER added AFTER INSERT ON jobs BEGIN
    INSERT INTO usage VALUES (new.owner, new.bytes) ON CONFLICT (owner) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER resized AFTER UPDATE OF bytes ON jobs BEGIN
    UPDATE usage SET bytes = bytes + new.bytes - old.bytes WHERE owner = new.owner;
END;
CREATE TRIGGER removed AFTER DELETE ON jobs BEGIN
    UPDATE usage SET bytes = bytes - old.bytes WHERE owner = old.owner;
END;
COMMIT;
PRAGMA user_version = 1;
