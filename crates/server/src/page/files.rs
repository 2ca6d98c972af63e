//! The page's files, which are part of the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// A second guard, behind the scripts' own care, against a reply that would run or load anything.
const POLICY: &str = "default-src 'self'; img-src 'self' data:; media-src blob:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'";

macro_rules! page_file {
    ($name:literal, $media_type:literal) => {
        (concat!("/page/", $name), $media_type, include_str!(concat!("../../page/", $name)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    page_file!("icon.svg", "image/svg+xml"),
    page_file!("style.css", "text/css; charset=utf-8"),
    page_file!("api.js", "text/javascript"),
    page_file!("attachments.js", "text/javascript"),
    page_file!("chat.js", "text/javascript"),
    page_file!("composer.js", "text/javascript"),
    page_file!("conversation.js", "text/javascript"),
    page_file!("dom.js", "text/javascript"),
    page_file!("export.js", "text/javascript"),
    page_file!("main.js", "text/javascript"),
    page_file!("markdown.js", "text/javascript"),
    page_file!("microphone.js", "text/javascript"),
    page_file!("models.js", "text/javascript"),
    page_file!("monitor.js", "text/javascript"),
    page_file!("patch.js", "text/javascript"),
    page_file!("reply.js", "text/javascript"),
    page_file!("scrolling.js", "text/javascript"),
    page_file!("server.js", "text/javascript"),
    page_file!("settings.js", "text/javascript"),
    page_file!("sidebar.js", "text/javascript"),
    page_file!("speech.js", "text/javascript"),
    page_file!("store.js", "text/javascript"),
    page_file!("turns.js", "text/javascript"),
];

pub fn add_routes<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    FILES.iter().fold(router, |router, &(path, media_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CACHE_CONTROL, "no-cache"),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
