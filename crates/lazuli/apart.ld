/* Linux maps code 64 KiB or more at a time, and the compiler's order puts something that runs into nearly every such
   block. This gathers the code that only one command runs, or only a rare case, so that the others never map it.
   The first pattern that matches wins, and one that matches nothing does no harm. */
SECTIONS {
  .text.apart : {
    /* Small functions that every command shares, whatever type they are named after */
    *(.text.*drop_in_place* .text.*raw_vec* .text._R*core5slice* .text._R*core3str* .text._R*core3fmt* .text._R*alloc3vec*)
    *(.text.*short_backtrace* .text.*insertion_sort_shift_left* .text.*insert_tail* .text.*$RF$T*fmt..Debug* .text.*tracing*)
    *(.text._R*5alloc* .text._R*4core3net* .text.*5alloc3vec* .text.*alloc..vec..Vec*Drop* .text.*4core3str* .text.*4core3cmp* .text.*4core6result*)
    *(.text.*dying_next* .text.*deallocate_and_ascend* .text.*slice_insert* .text.*push_with_handle* .text.*new_leaf*)
    *(.text.*btree..map..Iter* .text.*btree..map..Values* .text.*btree..set..Iter* .text.*BTreeMap*3get* .text.*BTreeMap*6insert*)
    *(.text.*9size_hint* .text.*parse_scalars* .text.*4core4cell* .text.*$RF$T*fmt..Display* .text.*6rustls4x509*)
    *(.text.*9visit_str* .text.*insert_fit* .text.*BTreeMap*Drop* .text.*5tokio4util* .text._R*3std4sync6poison*)
    *(.text.*choose_parent_kv* .text.*5tokio4sync* .text.*tokio..sync..mutex* .text.*8join_set* .text.*webpki..x509*)
    /* What the controller runs only with some flags */
    *(.text.*lazuli_nodes_plan6routes* .text.*lazuli_nodes_plan6ranges* .text.*lazuli_nodes_control*maintenance*)
    *(.text.*lazuli_services_plan4diff12private_link8diff_one* .text.*lazuli_services_control9admission* .text.*parse6review*)
    *(.text.*lazuli_azure*model*disk* .text.*maybe_done..MaybeDone* .text.*k8s_openapi*namespace*visit_map*)
    *(.text.*serde_json5value2de*serde_json..map..Map* .text.*serde_json..value..de..MapDeserializer* .text.*serde_json5value2de*deserialize_seq*)
    /* The controller's */
    *(.text.*lazuli_services_plan*)
    *(.text.*lazuli_services_control* .text.*lazuli_services_trace*)
    *(.text.*lazuli_reconcile* .text.*lazuli_apply* .text.*lazuli_azure*model* .text.*lazuli_azure*config* .text.*lazuli_arm*auth*)
    /* The other commands' */
    *(.text.*lazuli_disks_* .text.*6lazuli4disk* .text.*persistent_volume*)
    *(.text.*tonic* .text.*prost* .text.*axum* .text._ZN2h2* .text.*$h2..*)
    *(.text.*lazuli_scaling_* .text.*6lazuli9autoscale* .text.*lazuli_nodes_registry* .text.*6lazuli19credential_provider*)
    *(.text.*lazuli_sim* .text.*lazuli_inspect* .text.*6lazuli7explain* .text.*6lazuli4plan* .text.*clap_complete*)
    *(.text.*6lazuli6doctor* .text.*6lazuli7reading* .text.*6lazuli8simulate* .text.*6lazuli7webhook*)
    /* The readers of a Pod's parts, and of API groups that only doctor asks for */
    *(.text.*k8s_openapi*pod*visit_map* .text.*k8s_openapi*volume*visit_map* .text.*k8s_openapi*..container..*visit_map*)
    *(.text.*k8s_openapi*..apps..*visit_map* .text.*k8s_openapi*..storage..*visit_map*)
    /* Certificates in PKCS #12, a kubeconfig's token paths, and the texts of errors and panics */
    *(.text.*p12_keystore* .text.*pkcs12* .text.*pkcs5* .text._ZN3der* .text.*$der..* .text._ZN3aes* .text.*x509*)
    *(.text.*regex* .text.*aho_corasick* .text.*jsonpath* .text.*pest*)
    *(.text.*gimli* .text.*addr2line* .text.*miniz_oxide* .text.*rustc_demangle* .text.*backtrace*)
    *(.text.*annotate_snippets* .text.*encoding_rs* .text.*core..fmt..Debug*)
    *(.text.*4sha2* .text.*$sha2..* .text.*asn1_rs* .text.*der_parser* .text.*serde_path_to_error* .text.*OptionVisitor*visit_some*)
    /* Only large collections get this far */
    *(.text.*slice4sort* .text.*BalancingContext*)
  }
} INSERT AFTER .text;
